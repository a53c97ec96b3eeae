"""The lines that a plan prints: they train as one device does, and a whole dry run of them costs what was planned."""

import copy
import warnings

import pytest
import torch
import transformers
from helpers import saved_neox, token_ids
from models import bytes_by_axis

from lablib import Decoder, Mesh, dry_run, plan_decoding, plan_training, replay, trace
from lablib.sharding.placement import layout_of

WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 6, "vocab_size": 32000}
CONFIGS = {
    "llama": transformers.LlamaConfig(**WIDE, num_key_value_heads=8, architectures=["LlamaForCausalLM"]),
    "tied": transformers.LlamaConfig(**WIDE, tie_word_embeddings=True, architectures=["LlamaForCausalLM"]),
    "neox": transformers.GPTNeoXConfig(**WIDE, architectures=["GPTNeoXForCausalLM"]),
    "mixtral": transformers.MixtralConfig(
        **WIDE | {"num_hidden_layers": 4}, architectures=["MixtralForCausalLM"]
    ),
    "t5": transformers.T5Config(
        d_model=1024,
        d_ff=16384,
        num_heads=32,
        num_layers=4,
        dropout_rate=0,
        architectures=["T5ForConditionalGeneration"],
    ),
}


def case(family, shape, full=True, hardware="H100", **options):
    words = [
        family,
        *(f"{axis}{size}" for axis, size in shape.items()),
        *(f"{k}{v}" for k, v in options.items()),
    ]
    marks = [pytest.mark.full] if full else []
    return pytest.param(family, Mesh(**shape), hardware, options, id="-".join(words), marks=marks)


CASES = [
    case("llama", {"dp": 1}),
    case("llama", {"dp": 16}),
    case("llama", {"dp": 16}, zero=1),
    case("llama", {"dp": 16}, zero=2),
    case("llama", {"dp": 8, "tp": 2}, zero=3, full=False),
    case("llama", {"dp": 16}, zero=3, hardware="H100, Ethernet"),
    case("llama", {"dp": 16}, zero=3, microbatch=1, recompute=True),
    case("llama", {"tp": 16}),
    case("llama", {"tp": 8}, sequence_parallel=True, microbatch=1),
    case("llama", {"dp": 2, "tp": 4}, recompute=True),
    case("llama", {"pp": 4}, balance="cost"),
    case("llama", {"pp": 3, "tp": 8}, chunks=2, hardware="A100 80 GB"),
    case("llama", {"cp": 2, "tp": 2}),
    case("tied", {"dp": 4, "pp": 2, "tp": 4}, zero=1, sequence_parallel=True, recompute=True, full=False),
    case("neox", {"dp": 2, "pp": 3, "tp": 2}),
    case("neox", {"dp": 2, "pp": 2}, zero=2, chunks=2),
    case("mixtral", {"dp": 2, "ep": 4, "tp": 2}),
    case("mixtral", {"dp": 16}, zero=1),
    case("t5", {"dp": 2, "pp": 4, "tp": 2}, target_length=512),
    case("t5", {"dp": 2, "tp": 2}, target_length=512),
]


def second_step(code, checkpoint, shapes):
    names = {"checkpoint": checkpoint}
    exec(code, names)
    batch = [torch.ones(shape, dtype=torch.long) for shape in shapes]
    names["step"](*batch)  # the first makes the optimiser's state
    with trace(ops=True) as t:
        names["step"](*batch)
    return t


@pytest.mark.parametrize(("family", "mesh", "hardware", "options"), CASES)
def test_a_plan_costs_what_a_replay_of_its_whole_step_does(tmp_path, family, mesh, hardware, options):
    """The plan is put together from three layers. The dry run has every layer, microbatch and stage."""
    config = CONFIGS[family]
    config.save_pretrained(tmp_path)
    job = {"microbatch": 2, "length": 2048} | options
    batch = mesh["dp", "ep"].size * job["microbatch"] * max(2, mesh["pp"].size + 1)
    (plan,) = plan_training(config, mesh.size, hardware, batch=batch, mesh=mesh, **job)

    shapes = [(batch, 2048)] + [(batch, 512)] * 2 if family == "t5" else [(batch, 2048)] * 2
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "a dry run has no scores")
        traces = dry_run(second_step, plan.mesh, plan.code, tmp_path, shapes)
    run = replay(traces, hardware)
    assert plan.latency == pytest.approx(run.seconds, rel=0.1)
    assert plan.peak == pytest.approx(run.peak, rel=0.1)
    sent = sum(bytes_by_axis(traces[0].events, plan.mesh, 0).values())
    assert sum(plan.nbytes[0].values()) == pytest.approx(sent, rel=0.02)


def weights_after_a_step(code, checkpoint, *batch):
    names = {"checkpoint": checkpoint}
    exec(code, names)
    names["step"](*batch)
    model = names["stages"].model if "stages" in names else names["model"]
    moments = names["optimizer"].state
    return {
        name: (layout_of(weight), moments[weight]["exp_avg"]) for name, weight in model.named_parameters()
    }


def test_the_printed_lines_train_as_one_device_does(two, tmp_path):
    whole = saved_neox(tmp_path).float()
    ids = token_ids(4, 9)
    expected = copy.deepcopy(whole)
    expected(ids, labels=ids).loss.backward()
    gradients = {name: weight.grad for name, weight in expected.named_parameters()}

    plans = plan_training(whole.config, 2, batch=4, length=9, dtype=torch.float32, recompute=True)
    assert len(plans) == 3
    for plan in plans:
        labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100) if plan.mesh["pp"].size > 1 else ids
        for rank, held in enumerate(two.run(weights_after_a_step, plan.code, tmp_path, ids, labels)):
            for name, (layout, moment) in held.items():  # Adam's first moment is a tenth of the gradient
                torch.testing.assert_close(
                    10 * moment, layout.shard(gradients[name], rank), rtol=1e-3, atol=1e-5
                )


def test_the_printed_lines_decode_as_one_device_does(two, tmp_path):
    config = saved_neox(tmp_path).config
    prompts = [[1, 2], [3]]

    def generate(code):
        names = {"checkpoint": tmp_path}
        exec(code, names)
        return names["step"](prompts, 3).tokens

    expected = Decoder.from_pretrained(tmp_path).generate(prompts, 3).tokens
    for plan in plan_decoding(config, 2, batch=2, length=8, dtype=torch.float32):
        assert two.run(generate, plan.code) == [expected] * 2
