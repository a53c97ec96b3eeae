"""Huge arguments get an answer or a refusal. Each case would run for minutes, or fill memory, without its limit."""

import itertools

import pytest
import torch
from torch import nn
from transformers import GPTNeoXConfig

from lablib import (
    Cluster,
    Layout,
    Mesh,
    Policy,
    RankError,
    Schedule,
    calibrate,
    estimate_memory,
    plan_decoding,
    plan_reshard,
    plan_training,
    rules,
    solve,
    widgets,
)
from lablib.comm import Trace
from lablib.planner.machinery.limits import limit_training
from lablib.sharding.machinery import search_limit

BILLION = 10**9
NEOX = GPTNeoXConfig()
DEEP = GPTNeoXConfig(num_hidden_layers=50_000)


def mlp(layers):
    return nn.Sequential(*[nn.Linear(64, 64, device="meta")] * layers), (torch.empty(64, 64, device="meta"),)


REFUSED = {
    "axes": (lambda: Mesh(range(1, 10**12)), "1 to 10 axes"),
    "ranks of an axis": (lambda: Mesh(BILLION)[0].ranks_of(0), "list of 1,000,000,000 ranks"),
    "blocks": (lambda: Layout(Mesh((10**5, 10**5)), "S01", (8,)).block_sizes(0), "list of"),
    "parts": (lambda: Layout(Mesh(2), "S0", (BILLION,), parts={0: BILLION}), "list of"),
    "parts and blocks": (lambda: Layout(Mesh(2), "S0", (10**6,), parts={0: 10**5}), "fuse fewer"),
    "preview": (lambda: Policy({"0": rules.Column()}).preview(mlp(1)[0], Mesh(tp=BILLION)), "the limit is"),
    "solver: strategies": (lambda: solve(*mlp(1), Mesh((2,) * 10)), "Merge axes"),
    "solver: pairs": (lambda: solve(*mlp(4), Mesh((2,) * 6)), "Merge axes"),
    "solver: reshards": (lambda: solve(*mlp(1), Mesh((2,) + (1,) * 9)), "Merge axes"),
    "solver: modules": (lambda: solve(*mlp(10**4), Mesh(2)), "2,000 modules"),
    "microbatches": (lambda: Schedule.one_f_one_b(8, 10**8), "300,000 actions"),
    "stages": (lambda: Schedule.gpipe(10**12, 1), "1,024 ranks"),
    "chunks": (lambda: Schedule.interleaved(2, 2, chunks=BILLION), "300,000 actions"),
    "endless rows": (lambda: Schedule(itertools.repeat("F0 B0")), "1,024 ranks"),
    "endless row": (lambda: Schedule([itertools.repeat(("F", 0, 0))]), "300,000 actions"),
    "lines": (lambda: Schedule("F0 B0\n" * 10**6), "1,024 ranks"),
    "far stage": (lambda: Schedule([[("F", 0, 10**12)]]), "F0@0 appears 0 times"),
    "repeats": (lambda: calibrate(Mesh(), repeats=BILLION), "fewer repeats"),
    "sizes": (lambda: calibrate(Mesh(), sizes=range(4, 10**12)), "fewer or smaller"),
    "layers": (
        lambda: plan_decoding(GPTNeoXConfig(num_hidden_layers=BILLION), 8, batch=1, length=1),
        "100,000",
    ),
    "deep training": (lambda: plan_training(DEEP, 2**14, batch=2**20, length=1), "10,000 layers"),
    "pipelines": (
        lambda: limit_training([Mesh(pp=depth) for depth in range(1, 100)], 10_000),
        "too many pipelines",
    ),
    "tokens": (lambda: plan_training(NEOX, 8, batch=8, length=BILLION), "4,194,304 tokens"),
    "meshes": (lambda: plan_training(NEOX, 735_134_400, batch=1, length=1), "fewer divisors"),
    "deep decoding": (lambda: plan_decoding(DEEP, 2**14, batch=1, length=1), "too deep"),
    "batch": (lambda: plan_training(NEOX, 8, batch=10**400, length=1), "batch up to 1e60"),
    "cluster": (lambda: Cluster(10**400), "Start fewer"),
    "threads": (lambda: Cluster(1, threads=BILLION), "at most"),
    "timeout": (lambda: Cluster(1, timeout=1e30), "at most"),
    "bars": (lambda: widgets.memory_explorer(NEOX, Mesh(pp=1000)), "128 stages"),
    "lanes": (lambda: widgets.stage_timeline({"run": [Trace(0, 0, 1)] * 10**5}), "pixels high"),
    "pieces": (
        lambda: widgets.draw(Layout(Mesh((2, 2)), "S0S1", (2000, 2000), parts={0: 1000, 1: 1000})),
        "fewer fused parts",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_too_large_is_refused(name):
    call, words = REFUSED[name]
    with pytest.raises(ValueError, match=words):
        call()


def test_a_huge_mesh_still_answers():
    layout = Layout(Mesh(BILLION), "S0R", (10 * BILLION - 13, 8))
    assert [layout.local_shape(rank) for rank in (0, BILLION - 2, BILLION - 1)] == [(10, 8), (7, 8), (0, 8)]
    assert plan_reshard(layout, "RR").nbytes(0) == 320
    with pytest.raises(IndexError, match="ranks 0-999999999"):
        layout.nbytes(BILLION)
    alone = estimate_memory(NEOX, Mesh(), tokens=8)
    assert estimate_memory(NEOX, Mesh(dp=BILLION), rank=BILLION - 1, tokens=8) == alone


def test_a_picture_of_memory_needs_no_schedule_of_every_microbatch():
    few, many = (widgets.memory_explorer(NEOX, Mesh(pp=2), microbatches=n) for n in (2, BILLION))
    assert few.picture.caption == many.picture.caption


def test_a_search_for_a_reshard_gives_up(monkeypatch):
    monkeypatch.setattr(search_limit, "_MAX_SEARCH", 50_000)
    with pytest.raises(ValueError, match="too many ways"):
        plan_reshard(Layout(Mesh((2,) * 10), "S01234S56789", (64, 64)), "S98765S43210")


def test_calibration_asks_whether_memory_is_free(two):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lablib.runtime.host.free_memory", lambda: 8000)
            calibrate(Mesh(2))

    with pytest.raises(RankError, match="sizes of up to 1,000 bytes"):
        two.run(run)
