"""The planner against live ranks in bytes and memory, and against known figures. Clocks are for the benchmark."""

import dataclasses
import gc
import math
import pickle
from unittest import mock

import pytest
import torch
from helpers import saved_neox, tiny_neox, token_ids
from models import bytes_by_axis, measure_training
from planned_models import planned_families, tiny_config, tiny_model
from transformers import (
    BertConfig,
    GPTNeoXConfig,
    LlamaConfig,
    MixtralConfig,
    T5Config,
    T5ForConditionalGeneration,
)

from lablib import HARDWARE, Decoder, Hardware, Mesh, Schedule, plan_decoding, plan_training, trace, widgets
from lablib.decoder.cache import PagedCache
from lablib.planner.memory import in_flight
from lablib.planner.timing import pipeline_seconds

NEOX_20B = GPTNeoXConfig()
T5_11B = T5Config(d_model=1024, d_kv=128, d_ff=65536, num_layers=24, num_heads=128)
ROOMY = dataclasses.replace(HARDWARE["H100"], memory=math.inf)
SIZES = [pytest.param(n, marks=() if n == 2 else pytest.mark.full) for n in range(1, 9)]


def small(family):
    torch.manual_seed(0)
    if family.startswith("neox"):
        other = {"use_parallel_residual": False, "tie_word_embeddings": True} if "tied" in family else {}
        return tiny_neox(
            hidden_size=144, num_attention_heads=9, intermediate_size=577, num_hidden_layers=9, **other
        ).float()
    sizes = {
        "vocab_size": 53,
        "d_model": 96,
        "d_kv": 16,
        "num_heads": 9,
        "d_ff": 385,
        "num_layers": 5,
        "num_decoder_layers": 4,
    }
    activation = "gated-gelu" if "gated" in family else "relu"
    return T5ForConditionalGeneration(T5Config(**sizes, feed_forward_proj=activation, dropout_rate=0))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "family", ["neox", "t5", *(pytest.param(f, marks=pytest.mark.full) for f in ("neox, tied", "t5, gated"))]
)
def test_training_holds_and_sends_what_was_planned_on_every_mesh(clusters, family, size):
    model, batch = small(family), 3 * size
    plans = plan_training(model.config, size, batch=batch, length=32, target_length=16, dtype=torch.float32)
    assert len(plans) == sum(size % (pp * tp) == 0 for pp in range(1, 9) for tp in range(1, 9))
    for plan in plans:
        ids = token_ids(plan.microbatches, 32)
        shared = {"decoder_input_ids": ids[:, :16]} if "t5" in family else {}
        schedule = Schedule.one_f_one_b(plan.mesh["pp"].size, plan.microbatches)
        results = clusters(size).run(measure_training, model, plan.mesh, schedule, ids, **shared)
        for rank, memory, nbytes in zip(plan.mesh["pp"].ranks_of(0), plan.memory, plan.nbytes):
            held, events = results[rank]
            assert held[:3] == memory[:3] and held[3] == pytest.approx(memory.activations, rel=0.1), plan
            # The planner leaves out a few numbers, such as the loss.
            sent = bytes_by_axis(events, plan.mesh, rank)
            assert sent == pytest.approx(nbytes, rel=0.02, abs=16), plan


@pytest.mark.parametrize("size", SIZES)
def test_decoding_holds_and_sends_what_was_planned_on_every_mesh(clusters, tmp_path, size):
    config = saved_neox(
        tmp_path, hidden_size=144, num_attention_heads=9, intermediate_size=577, num_hidden_layers=9
    ).config

    def run(mesh, microbatches):
        decoder = Decoder.from_pretrained(tmp_path, mesh, kernels="torch")
        spy = mock.patch.object(PagedCache, "__init__", autospec=True, side_effect=PagedCache.__init__)
        with spy as made, trace() as messages:  # five steps of one token each
            decoder.generate([[1]] * 8, max_new_tokens=5, min_new_tokens=5, microbatches=microbatches)
        cache = made.call_args.args[0]
        sent = [e for e in messages.events if e.op != "broadcast" and "int64" not in e.payload]
        return decoder.nbytes, cache.keys.nbytes + cache.values.nbytes, sent

    for plan in plan_decoding(config, size, batch=8, length=5, dtype=torch.float32):
        dp, pp, tp = plan.mesh.shape
        if (
            dp == 1 and 8 % plan.microbatches == 0
        ):  # replicas never talk: more of them is a smaller case again
            results = clusters(size).run(run, Mesh(pp=pp, tp=tp), plan.microbatches)
            for rank, memory, nbytes in zip(plan.mesh["pp"].ranks_of(0), plan.memory, plan.nbytes):
                weights, cache, events = results[rank]
                assert weights == pytest.approx(memory.weights, rel=0.01) and cache == memory.activations, (
                    plan
                )
                assert bytes_by_axis(events, plan.mesh, rank) == {
                    axis: 5 * n for axis, n in nbytes.items()
                }, plan


@pytest.mark.parametrize("family", ["neox", "t5, gated"])
def test_mfu_counts_the_flops_that_torch_counts_and_no_recomputation(family):
    from torch.utils.flop_counter import FlopCounterMode

    model, ids = small(family), token_ids(2, 32)
    job = {"batch": 2, "microbatch": 2, "length": 32, "target_length": 16}
    plans = [plan_training(model.config, 1, **job, recompute=recompute)[0] for recompute in (False, True)]
    for part in [model.encoder, model.decoder] if "t5" in family else [model]:
        part.set_attn_implementation("eager")  # the counter misses fused attention on a CPU
    with FlopCounterMode(display=False) as counter:
        model(ids, **({"decoder_input_ids": ids[:, :16]} if "t5" in family else {}))
    masked = 0 if "t5" in family else 9 * 2 * 64 * 31 * 144  # eager attention computes what a fused one skips
    for plan in plans:
        flops = plan.mfu * plan.latency * HARDWARE["H100"].flops
        assert flops == pytest.approx(3 * (counter.get_total_flops() - masked), rel=1e-3)
    assert plans[1].mfu < plans[0].mfu


@pytest.mark.parametrize(
    ("config", "model"), [(NEOX_20B, "AutoModelForCausalLM"), (T5_11B, "AutoModelForSeq2SeqLM")]
)
def test_half_precision_training_takes_16_bytes_for_each_of_the_real_models_weights(config, model):
    import transformers

    with torch.device("meta"):
        count = getattr(transformers, model).from_config(config).num_parameters()
    (plan,) = plan_training(config, 1, ROOMY, batch=1, length=1)
    assert plan.memory[0][:3] == (2 * count, 2 * count, 12 * count)
    replicas = next(
        p for p in plan_training(config, 4, ROOMY, batch=4, length=1, zero=1) if p.mesh.shape[0] == 4
    )
    assert replicas.memory[0].optimizer == 3 * count


@pytest.mark.parametrize(
    "each", [[3.0] * 4, [2, 2, 2, 3.5], [2] * 12 + [1] * 19 + [1.7], [5, 1], [1, 1, 4, 4, 1]]
)
@pytest.mark.parametrize("microbatches", [1, 3, 40, 128])
def test_the_pipelines_formula_agrees_with_its_simulation(each, microbatches):
    whole = Schedule.one_f_one_b(len(each), microbatches).simulate(
        forward=[t / 3 for t in each], backward=[2 * t / 3 for t in each]
    )
    assert pipeline_seconds(each, [0] * len(each), microbatches) == pytest.approx(whole.duration, rel=0.05)


@pytest.mark.parametrize(("ranks", "chunks"), [(2, 1), (4, 1), (2, 2), (4, 3)])
@pytest.mark.parametrize("microbatches", [1, 2, 4, 6, 24])
def test_the_formulas_know_interleaving(ranks, chunks, microbatches):
    run = Schedule.interleaved(ranks, microbatches, chunks=chunks).simulate(forward=1, backward=2)
    seconds = pipeline_seconds([3 * chunks] * ranks, [0] * ranks, microbatches, chunks)
    has_a_short_group = microbatches > ranks and microbatches % ranks  # its gaps are partly filled
    assert seconds == pytest.approx(run.duration, rel=0.06 if has_a_short_group else 0)
    assert tuple(sum(in_flight(rank, ranks, microbatches, chunks)) for rank in range(ranks)) == run.peak


def test_times_worked_out_by_hand():
    """Only arithmetic costs here, or only reading, or only latency."""
    free = {"memory": math.inf, "flops": math.inf, "bandwidth": 1e30, "efficiency": 1, "inside": (0, 0)}
    weights = 44 * 12 * 6144**2 + 50432 * 6144

    def latencies(planner, devices, changes, **sizes):
        return {
            p.mesh.shape: p.latency for p in planner(NEOX_20B, devices, Hardware(**free | changes), **sizes)
        }

    times = latencies(plan_training, 4, {"flops": 1e12}, batch=8, length=1)
    assert times[4, 1, 1] == pytest.approx(6 * weights * 2 / 1e12, rel=1e-3) == times[1, 1, 4]
    assert times[1, 4, 1] == pytest.approx(times[4, 1, 1] * (8 + 3) / 8, rel=0.05)
    times = latencies(plan_decoding, 4, {"bandwidth": 1e12}, batch=1, length=1)
    assert times[4, 1, 1] == pytest.approx(2 * weights / 1e12, rel=1e-3) == times[1, 4, 1]
    assert times[1, 1, 4] == pytest.approx(times[4, 1, 1] / 4, rel=1e-3)
    times = latencies(plan_training, 2, {"inside": (1, 0)}, batch=2, length=1)
    assert times[1, 1, 2] == pytest.approx(2 * 2 * (4 * 44 + 4))


def test_a_prompt_costs_its_arithmetic_once_whatever_the_batch():
    only_flops = Hardware(memory=math.inf, flops=1e12, bandwidth=1e30, efficiency=1, inside=(0, 0))
    layer = 2 * 500 * 12 * 6144**2 + 4 * 6144 * (500 * 501 // 2)
    expected = (44 * layer + 2 * 50432 * 6144) / 1e12
    for plan in plan_decoding(NEOX_20B, 4, only_flops, batch=7, length=500):
        assert plan.first_token == pytest.approx(expected / plan.mesh["tp"].size)
    assert plan_training(NEOX_20B, 8, batch=8, length=2048)[0].first_token is None


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_decoding_in_one_byte_holds_half_as_much(dtype):
    job = {"batch": 4, "length": 100, "mesh": Mesh(tp=2)}
    (narrow,), (usual,) = (plan_decoding(NEOX_20B, 2, dtype=each, **job) for each in (dtype, torch.bfloat16))
    assert 2 * narrow.peak == usual.peak and narrow.latency < usual.latency


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_training_in_one_byte_halves_the_weights_and_gradients_and_computes_in_16_bits(dtype):
    config = tiny_config(LlamaConfig)
    job = {"batch": 4, "length": 8, "mesh": Mesh(dp=2)}
    (narrow,), (usual,) = (plan_training(config, 2, dtype=each, **job) for each in (dtype, torch.bfloat16))
    weights, gradients, optimizer, activations = usual.memory[0]
    assert narrow.memory == ((weights // 2, gradients // 2, optimizer, activations),)
    assert 2 * narrow.nbytes[0]["dp"] == usual.nbytes[0]["dp"]
    warning, code = narrow.code.split("\n", 1)
    assert f"cannot train in {dtype}" in warning and code == usual.code


def test_a_single_microbatch_needs_no_room_for_a_second_gradient():
    config = GPTNeoXConfig(hidden_size=128, num_attention_heads=4, intermediate_size=512, num_hidden_layers=2)
    one, two = (plan_training(config, 1, batch=rows, length=8, dtype=torch.float32)[0] for rows in (1, 2))
    table = 4 * 128 * config.vocab_size
    assert one.memory == two.memory and one.temporary[0] == 0 and two.temporary[0] >= table * 0.9


def test_an_axis_is_fast_only_if_it_stays_in_a_server():
    def fast(*shape):
        return [beta < 1e-11 for beta in HARDWARE["H100"].mesh(*shape).beta]

    assert fast(1, 2, 3) == [True] * 3 and fast(4, 2, 4) == [False, True, True]
    assert fast(2, 2, 8) == [False, False, True] and fast(1, 1, 16) == fast(8, 1, 3) == [False] * 3


def test_plans_fit_and_come_fastest_first():
    plans = plan_training(NEOX_20B, 4096, batch=2048, length=2048)
    assert all(plan.peak <= 80e9 and plan.mesh.size == 4096 for plan in plans)
    assert [plan.latency for plan in plans] == sorted(plan.latency for plan in plans)
    assert len(plans) < len(
        plan_training(NEOX_20B, 4096, ROOMY, batch=2048, length=2048)
    ) and "modelled" in repr(plans[0])


def test_every_mesh_is_ranked_or_has_its_reason():
    plans = plan_training(NEOX_20B, 128, batch=32, length=2048)
    assert len(plans) + len(plans.dropped) == 8 * 9 // 2 and f"{plans[0]!r}\n" in str(plans)
    for shape, words in {
        (1, 1, 128): "no head",
        (1, 128, 1): "no layer",
        (64, 2, 1): "needs a microbatch",
        (32, 4, 1): "GB, and has 80",
    }.items():
        assert words in plans.dropped[shape] and words in str(plans)
    bert = plan_training(tiny_config(BertConfig), 2, batch=2, length=8)
    assert "no policy" in bert.dropped[1, 1, 2] and "layers of a Bert" in bert.dropped[1, 2, 1]


def test_one_mesh_is_planned_whether_it_fits_or_not_and_with_the_hardwares_links():
    job = {"batch": 8, "length": 2048}
    (plan,) = plan_training(NEOX_20B, 8, mesh=Mesh(dp=8), **job)
    assert not plan.fits and "too much" in repr(plan)
    (plan,) = plan_training(NEOX_20B, 8, mesh=Mesh(tp=2, pp=4, links="ethernet"), **job)
    assert plan.fits and plan in plan_training(NEOX_20B, 8, **job)
    (plan,) = plan_decoding(NEOX_20B, 2, mesh=Mesh(dp=2), batch=1024, length=2048)
    assert not plan.fits


def test_a_model_with_experts_is_planned_over_ep_too():
    plans = plan_training(tiny_config(MixtralConfig), 2, batch=2, length=8)
    assert {plan.mesh.shape for plan in plans} == {(2, 1, 1, 1), (1, 2, 1, 1), (1, 1, 2, 1), (1, 1, 1, 2)}
    assert all((plan.times["ep"] > 0) == (plan.mesh["ep"].size > 1) for plan in plans)


def test_a_plan_depends_on_none_of_the_callers_settings():
    """Each config differs in a field that costs nothing, so that none is remembered from another."""

    def plan(**changes):
        return plan_training(tiny_config(LlamaConfig, **changes), 1, batch=1, length=8, dtype=torch.float32)

    expected = plan(bos_token_id=3)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert plan(bos_token_id=4) == expected
    assert plan(attn_implementation="flash_attention_2") == expected
    assert gc.isenabled() and pickle.loads(pickle.dumps(expected)).dropped == {}


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_every_family_is_planned_or_refused():
    unplanned = {}
    for name in planned_families():
        try:
            plans = plan_training(tiny_model(name).config, 2, batch=2, length=16, dtype=torch.float32)
        except ValueError as error:
            unplanned[name] = str(error)
            continue
        assert all(plan.latency > 0 and plan.peak > 0 for plan in plans), name
        unplanned |= {(name, shape): reason for shape, reason in plans.dropped.items() if shape[-1] == 2}
    assert len(unplanned) < 0.1 * len(planned_families()), unplanned


def test_bad_input_is_explained():
    sizes = {"batch": 8, "length": 2048}
    for attempt, words in [
        (lambda: plan_training(NEOX_20B, 2, **sizes), r"no mesh fits: the leanest needs 2\d\d GB"),
        (lambda: plan_training(NEOX_20B, 4099, **sizes), "larger batch or fewer devices"),
        (lambda: plan_training(NEOX_20B, 0, **sizes), "devices is a whole number"),
        (lambda: plan_training(NEOX_20B, 8, "TPU", **sizes), "one of .*H100"),
        (lambda: plan_training(NEOX_20B, 8, zero=4, **sizes), "from 0 to 3"),
        (lambda: plan_training(NEOX_20B, 8, chunks=0, **sizes), "chunks is a whole number"),
        (lambda: plan_training(NEOX_20B, 8, recompute="full", **sizes), "True or False"),
        (lambda: plan_training(NEOX_20B, 8, mesh=Mesh(tp=4), **sizes), "make them equal"),
        (lambda: plan_training(NEOX_20B, 8, mesh=Mesh(8), **sizes), "name the axes"),
        (lambda: plan_training(NEOX_20B, 2, mesh=Mesh(ep=2), **sizes), "expert"),
        (lambda: plan_training(NEOX_20B, 4, mesh=Mesh(cp=4), batch=1, length=2**20), "up to 262,144 tokens"),
        (lambda: plan_decoding(NEOX_20B, 2, mesh=Mesh(cp=2), **sizes), "use dp, pp and tp"),
        (lambda: plan_decoding(GPTNeoXConfig(hidden_act="mish"), 8, **sizes), "in this config, hidden_act"),
        (lambda: plan_decoding(T5_11B, 8, **sizes), "type gpt_neox, llama.*not t5"),
        (lambda: plan_decoding("EleutherAI/gpt-neox-20b", 8, **sizes), "config .* not str"),
        (lambda: Hardware(memory=1, flops=0, bandwidth=1), "flops is a positive"),
        (lambda: Hardware(memory=1, flops=1, bandwidth=1, between="wifi"), "nvlink"),
        (lambda: widgets.planner_explorer(NEOX_20B, task="serving", **sizes), "'decoding'"),
    ]:
        with pytest.raises(ValueError, match=words):
            attempt()


def test_the_widget_ranks_as_the_planner_does():
    explorer = widgets.planner_explorer(NEOX_20B, 8, task="decoding", batch=1, length=512)
    plans = plan_decoding(NEOX_20B, 8, batch=1, length=512)
    for by, best in ("throughput", plans[0]), ("latency", min(plans, key=lambda plan: plan.latency)):
        explorer.controls["by"].value = by
        assert "{}: dp={}, pp={}, tp={}, modelled".format(by, *best.mesh.shape) in repr(explorer)
    explorer.controls["batch"].value = 4096
    assert "0 of 10 meshes" in repr(explorer) and "leanest" in repr(explorer)
