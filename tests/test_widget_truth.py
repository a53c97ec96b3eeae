"""What the widgets say is so: typed numbers, the words in pictures, and what pointing shows."""

import asyncio

import numpy as np
import pytest
import torch
import torch.distributed as dist
from browser.gallery import recorded_stages
from models import Block
from pictures import watch
from test_widget_extremes import buckets, decoder, ring
from transformers import GPTNeoXConfig, T5Config

from lablib import (
    Hardware,
    Mesh,
    Schedule,
    collective_time,
    comm,
    plan_training,
    rank,
    replay,
    solve,
    trace,
    widgets,
)
from lablib.comm import Event, Trace
from lablib.widgets import prompts
from lablib.widgets.coverage import Coverage
from lablib.widgets.lettering import Font
from lablib.widgets.roles import roles_of
from lablib.widgets.style import format_seconds
from lablib.widgets.tokens import spell


@pytest.fixture
def pictures(monkeypatch):
    return watch(monkeypatch)


def number(name):
    """A control of the cost explorer, with no picture to draw."""
    control = widgets.cost_explorer(Mesh(8, links="infiniband")).controls[name]
    control.unobserve(None, "value")
    return control


@pytest.mark.parametrize("link", comm.LINKS)
def test_the_cost_explorer_agrees_with_the_model(link):
    mesh = Mesh(8, links=link)
    explorer = widgets.cost_explorer(mesh, nbytes=1234)
    assert explorer.controls["alpha"]._box.value == f"{mesh.alpha[0] * 1e6:g} µs"
    assert f"takes {format_seconds(collective_time('all_reduce', 1234, mesh[0]))}," in repr(explorer)


TYPED = {
    "size": [
        ("64", 64),
        ("1 GB", 1000),
        ("2", 2000),
        ("1kb", 0.001),
        ("2 MiB", 2.097152),
        (" 1e3 bytes ", 0.001),
    ],
    "alpha": [("14", 14), ("1.5ms", 1500), ("3 us", 3), ("3.4 μs", 3.4), (".5 µs", 0.5), ("0", 0)],
    "beta": [("7", 7), ("50 GB/s", 20), ("100 Gb/s", 80), ("400 gbps", 20), ("1 ns", 1000)],
    "ranks": [("64", 64), ("96", 96), ("4,096", 4096), ("2k", 2000), ("2Ki", 2048), ("1e3", 1000)],
}


@pytest.mark.parametrize("name", TYPED)
def test_any_number_can_be_typed_with_its_unit(name):
    control = number(name)
    for text, value in TYPED[name]:
        control._box.value = text
        assert (control.value, control._problem.value) == (value, ""), text
    control._slider.value = 1
    assert control.value == control.options[1] and control._box.value != text


BAD = {
    "size": ["", "<b>", "1 ms", "1,5 GB", "-1", "0", "nan", "inf", "1e99", "1e999999999", "9" * 5000, "1 2"],
    "beta": ["0 GB/s", "1 gb/s"],  # bits or bytes?
    "ranks": ["2.5", "1", "1 GB"],
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_read_is_explained_and_changes_nothing(name):
    control = number(name)
    before = control.value
    for text in BAD[name]:
        control._box.value = text
        assert control.value == before and "It is still" in control._problem.value, text
        assert "<b>" not in control._problem.value
    control.index = 1
    assert not control._problem.value


def test_the_planner_takes_96_devices():
    explorer = widgets.planner_explorer(GPTNeoXConfig(), 8, batch=96, length=2048)
    explorer.controls["devices"]._box.value = "96"
    best = plan_training(GPTNeoXConfig(), 96, batch=96, length=2048)[0]
    assert "96 devices fit; best by throughput: dp={}, pp={}, tp={}".format(*best.mesh.shape) in repr(
        explorer
    )


def test_only_a_filter_cuts_a_token(pictures):
    explorer = widgets.sampling_explorer(decoder(), "The United States of", temperature=0.001, top_p=1)
    changes = [words for words in pictures[-1].words if "→" in words]
    assert len(changes) == 15 and all(words.endswith("→ <0.1%") for words in changes[1:])
    explorer.controls["top_k"].value = 5
    assert [words.endswith("cut") for words in pictures[-1].words if "→" in words] == [False] * 5 + [
        True
    ] * 10


def test_characters_that_the_font_lacks_go_by_their_names(pictures):
    assert Font().spell("é ねコ、猫🚀 שם") == "é ‹ne KO comma U+732B rocket› ‹shin final mem›"
    tokenizer = decoder().tokenizer
    assert "".join(spell(tokenizer, token) for token in tokenizer.encode("🚀")) == r"\xf0\x9f\x9a\x80"
    explorer = widgets.sampling_explorer(decoder(), "<b>ねこ")
    assert "'<b>‹ne ko›'" in pictures[-1].words[0]
    assert "&lt;b&gt;ねこ" in explorer._sheet.value  # for a browser, which may well have the font


def test_long_words_are_broken_and_shortened_between_words():
    font = Font()
    words = "activations of microbatch 0, stage 0 to 1"
    assert font.shorten(words, font.width("activations of microba…")) == "activations of…"
    assert font.shorten(words, font.width("…atch 0, stage 0 to 1"), keep_end=True) == "…0, stage 0 to 1"
    assert " ".join(font.wrap(words, 130)) == words


def test_enter_draws_once_whether_or_not_the_text_is_new(monkeypatch):
    monkeypatch.setattr(prompts, "_PATIENCE", 0)
    box, drawn = prompts._Prompt("old"), []
    box.observe(lambda change: drawn.append(change.new), "value")

    async def enter(text):  # in the order in which a browser reports it
        box._handle_custom_msg({"event": "submit"}, [])
        box.value = text
        await asyncio.sleep(0.01)

    for text in "old", "new", "new":
        asyncio.run(enter(text))
    assert drawn == ["old", "new", "new"]


def block_and_batch():
    with torch.device("meta"):
        return Block(2048, 16, "split"), (torch.empty(8, 2048, 2048, requires_grad=True),)


SERVERS = Mesh((2, 4), links=("infiniband", "nvlink"))


def test_each_stop_of_the_budget_is_another_plan_and_weights_split_as_it_falls(pictures):
    explorer = widgets.solution_explorer(
        *block_and_batch(), Mesh(4, links="nvlink"), flops=1e14, optimizer="adam", time_limit=60
    )
    budget = explorer.controls["budget"]
    for index in reversed(range(len(budget.options) - 1)):
        budget.index = index
    split = [drawn.words.count("column") + drawn.words.count("row") for drawn in pictures]
    assert len({tuple(drawn.words) for drawn in pictures}) == len(budget.options)
    assert split == [0, 0, 1, 3, 4]


def test_one_split_has_one_name():
    solution = solve(*block_and_batch(), SERVERS, memory_budget=1_073_979_393, flops=1e14, optimizer="adam")
    names = {}
    for node, roles in roles_of(solution).items():
        if node.op in ("add", "layer_norm", "gelu", "scaled_dot_product_attention"):
            names.setdefault(str(solution.strategies[node.name].output_sharding_spec), set()).add(
                tuple(roles)
            )
    assert names == {
        "S0S1R": {("data", "data")},
        "S0RS1": {("data", "features")},
        "S0S1RR": {("data", "heads")},
    }


def test_what_is_held_is_counted_in_microbatches_under_any_schedule(pictures):
    for schedule, held in [
        (Schedule.one_f_one_b(4, 16), ["4", "3", "2", "1"]),
        (Schedule.interleaved(4, 16), ["5.5", "4.5", "3.5", "2.5"]),
    ]:
        widgets.draw(schedule)
        words = pictures[-1].words
        assert [words[words.index(f"rank {r}") + 1] for r in range(4)] == held


@pytest.mark.parametrize(("tied", "head"), [(True, "head*"), (False, "head")])
def test_a_tied_head_has_its_star(pictures, tied, head):
    widgets.t5_stage_explorer(T5Config(tie_word_embeddings=tied))
    assert any(words.endswith(f"final norm\n{head}") for words in pictures[-1].words)


def test_pointing_at_a_block_tells_its_rank_indices_and_bytes():
    explorer = widgets.layout_explorer(Mesh((2, 2)), "S0R", (50304, 4096))
    block = "rows 25152:50304\ncolumns 0:4096\n25152×4096 of float32: 412,090,368 bytes (412 MB)"
    assert f"rank 3\n{block}<" in explorer._sheet.value
    assert f"{block} on each<" in explorer._sheet.value
    explorer.controls["spec"].value = "S0S1"
    assert "rank 3\nrows 25152:50304\ncolumns 2048:4096" in explorer._sheet.value


def test_a_message_is_an_arrow_and_one_call_is_drawn_alone(pictures):
    view = widgets.timeline(ring(4, 3))
    assert len(pictures[-1].arrows) == 12
    assert sum(tip[1] > tail[1] for tail, tip in pictures[-1].arrows) == 9  # the last rank's go up
    view.controls["calls"].value = 5, 5
    ((tail, tip),) = pictures[-1].arrows
    assert tail[0] < tip[0] and tail[1] > tip[1] and "rank 0: 1 recv" in repr(view)
    lines = pictures[-1].words
    assert ring(4, 1)[0].events[0].site.strip() in " ".join(lines) and any(
        "from rank 3" in line for line in lines
    )


def test_the_calls_of_any_rank_can_be_chosen():
    traces = ring(2, 2)
    del traces[1].events[3:]
    view = widgets.timeline(traces)
    view.controls["lane"].value = 1
    assert view.controls["calls"].max == 3 and "rank 1: 1 send, 1 recv, 1 all_reduce" in repr(view)


def test_calls_that_overlap_are_not_counted_twice(pictures):
    events = [Event("send", 8, (0, 1), 1, "", "", start, end) for start, end in [(1, 7), (2, 3), (2, 8)]]
    widgets.stage_timeline({"run": [Trace(0, 0, 10, events)]})
    assert "30% busy" in pictures[-1].words


def test_overlap_has_a_row_for_computing_and_one_for_each_call_under_way(pictures):
    (record,) = traces = buckets(1, 10)
    view = widgets.timeline(traces)
    words = pictures[-1].words
    hidden, exposed = format_seconds(record.hidden_seconds), format_seconds(record.exposed_seconds)
    assert "computing" in words and f"whole trace: {hidden} hidden, {exposed} exposed" in words
    bars = [spot for spot in view.picture.spots if "held the rank up for" in spot.words]
    assert len({bar.outline[0][1] for bar in bars}) == len(bars) == 10
    widgets.stage_timeline({"run": traces})
    assert f"{1 - record.exposed_seconds / (record.end - record.start):.0%} busy" in pictures[-1].words
    widgets.timeline(ring(2, 1))
    assert "computing" not in pictures[-1].words


def test_regions_are_named_saved_and_drawn(two, tmp_path, pictures):
    def run():
        with trace() as t, t.region("trace"):
            with pytest.raises(KeyError), t.region("swap"):
                for _ in range(2):
                    (dist.recv if rank() else dist.send)(torch.ones(2), 1 - rank())
                raise KeyError
            with pytest.raises(TypeError, match="is text"), t.region(1):
                pass
        with pytest.raises(ValueError, match="has ended"), t.region("late"):
            pass
        comm.save_trace(tmp_path / "trace.json", t)
        return t

    traces, loaded = two.run(run), comm.load_trace(tmp_path / "trace.json")
    for before, after in zip(traces, loaded, strict=True):
        outer, inner = before.regions
        assert before.start <= outer.start <= inner.start <= before.events[0].start
        assert before.events[-1].end <= inner.end <= outer.end <= before.end
        assert [region.name for region in after.regions] == ["trace", "swap"]
        assert after.regions[1].end - after.regions[1].start == pytest.approx(
            inner.end - inner.start, abs=1e-6
        )
    spots = [spot.words for spot in widgets.draw(loaded).spots]
    assert sum(words.startswith("swap: ") for words in spots) == 2 and len(pictures[-1].arrows) == 2


def test_a_replays_columns_add_up_to_its_times_and_keep_its_peak():
    run = replay(recorded_stages(3, 4, 50), "H100")
    edges = np.linspace(0, run.seconds, 38)
    for timeline in run.timelines:
        coverage = Coverage(timeline, run.hardware)
        drawn = {cause: shares.mean() * run.seconds for cause, shares in coverage.causes(edges).items()}
        drawn["waiting"] -= run.seconds - timeline.end
        assert drawn == pytest.approx(timeline.times, abs=1e-9)
        assert max(sum(coverage.memory_by_kind.values())[coverage.fullest_moments(edges)]) == timeline.peak


def test_a_replay_follows_the_chosen_hardware_and_answers_pointing():
    traces = recorded_stages(2, 2, 4)
    explorer = widgets.replay_explorer(traces)
    explorer.controls["hardware"].value = "RTX 4090"
    assert f"4 × RTX 4090, modelled: {format_seconds(replay(traces, 'RTX 4090').seconds)}" in repr(explorer)
    assert "does not fit" in repr(explorer)
    assert any("mm, backward" in spot.words and "layers.3" in spot.words for spot in explorer.picture.spots)
    assert "&lt;b&gt;y" in explorer._sheet.value and "<b>" not in explorer._sheet.value


def test_a_launch_that_is_wide_enough_answers_pointing():
    slow_host = Hardware(memory=1e12, flops=1e18, bandwidth=1e18, launch=1)
    words = [spot.words for spot in widgets.draw(replay(recorded_stages(2, 1, 1), slow_host)).spots]
    assert any(each.startswith("1 s: the host launches mm") for each in words)
    assert "1 s: the host launches a call" in words
