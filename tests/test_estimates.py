"""`estimate_memory` against what live ranks hold, for each axis and option."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from helpers import token_ids
from planned_models import planned_families, tiny_config, tiny_model

from lablib import (
    Mesh,
    Pipeline,
    Schedule,
    ShardedOptimizer,
    estimate_memory,
    no_sync,
    parallelize,
    rank,
    shard_batch,
    split_stages,
    trace,
    vocab_parallel_cross_entropy,
    widgets,
    world_size,
)

TOKENS = 32
LLAMA = "LlamaForCausalLM"
MIXTRAL = "MixtralForCausalLM"
LLAMA_70B = transformers.LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def saved_by(model, step):
    """The bytes that autograd holds: at their peak, and while the result of `step` is still there."""
    weights = {held.untyped_storage().data_ptr() for held in (*model.parameters(), *model.buffers())}
    live, peaks = weakref.WeakSet(), [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            self.size = storage.data_ptr(), storage.nbytes() * (storage.data_ptr() not in weights)
            live.add(self)
            peaks.append(sum(dict(saved.size for saved in live).values()))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        result = step()
    left = sum(dict(saved.size for saved in live).values())
    del result
    return max(peaks), left


def measure(name, changes, shape, schedule=None, dtype=torch.float32, recompute=False, **options):
    """On a rank: what a step of training holds, and the estimate."""
    mesh = Mesh(**shape)
    whole = tiny_model(name, **changes).to(dtype).train()
    with trace() as messages:
        estimate = estimate_memory(
            whole.config,
            mesh,
            rank=rank(),
            tokens=TOKENS,
            schedule=schedule,
            dtype=dtype,
            recompute=recompute,
            **options,
        )
    assert not messages.events and world_size() == mesh.size
    if recompute:  # the other kind recomputes under hooks of its own, out of our sight
        whole.gradient_checkpointing_enable({"use_reentrant": True})

    if schedule:
        model = split_stages(whole, mesh, schedule=schedule, gather_logits=False, **options)
        pipeline = Pipeline(model, schedule, lambda y, ids: vocab_parallel_cross_entropy(y, ids, mesh["tp"]))
        ids = token_ids(schedule.microbatches, TOKENS)
        step = partial(pipeline.step, ids, target=ids)
    else:
        model = parallelize(whole, mesh, gather_logits=False, **options)
        ids = token_ids(mesh["dp", "ep"].size, TOKENS)
        part = shard_batch({"input_ids": ids, "labels": ids}, mesh)

        def step():
            model(**part, use_cache=False).loss.backward()

    activations, _ = saved_by(model, step)
    optimizer = ShardedOptimizer(model, torch.optim.AdamW)
    optimizer.step()
    state = [tensor for kept in optimizer.state.values() for tensor in kept.values() if tensor.ndim]
    if options.get("zero") == 1:  # its gradients are whole until they have been averaged
        optimizer.zero_grad()
        with no_sync(model):
            step()
    weights = list(model.parameters())
    return (nbytes(weights), nbytes(w.grad for w in weights), nbytes(state), activations), tuple(estimate)


def case(name, shape, changes=None, full=False, **options):
    words = [
        name[:5],
        *(f"{axis}{size}" for axis, size in shape.items()),
        *options,
        str(options.get("zero", "")),
    ]
    marks = [pytest.mark.full] if full else []
    return pytest.param(name, changes or {}, shape, options, id="-".join(filter(None, words)), marks=marks)


TIED = {"tie_word_embeddings": True, "num_hidden_layers": 5, "vocab_size": 701}
ONE_F_ONE_B = Schedule.one_f_one_b(2, 4)
CASES = [
    case(LLAMA, {"tp": 4}),  # with copies of the key-value heads
    case(LLAMA, {"pp": 2, "tp": 2}, TIED, schedule=ONE_F_ONE_B, balance="cost"),
    case(LLAMA, {"pp": 2, "tp": 2}, TIED, schedule=ONE_F_ONE_B, recompute=True),
    case(LLAMA, {"pp": 2, "dp": 2}, TIED, schedule=Schedule.interleaved(2, 4, chunks=2), zero=1),
    case(LLAMA, {"dp": 2, "tp": 2}, sequence_parallel=True, zero=2),
    case(LLAMA, {"cp": 2, "dp": 2}, zero=3),
    case(LLAMA, {"tp": 2, "cp": 2}, dtype=torch.bfloat16, zero=1),
    case(MIXTRAL, {"ep": 2, "tp": 2}),
    case(MIXTRAL, {"dp": 2, "ep": 2}, zero=2),
    case(MIXTRAL, {"ep": 2, "cp": 2}, full=True, zero=3),
    case(MIXTRAL, {"ep": 4}, full=True, recompute=True),
    case(MIXTRAL, {"pp": 2, "ep": 2}, full=True, schedule=ONE_F_ONE_B),
    case(LLAMA, {"cp": 4}, full=True),
    case(LLAMA, {"tp": 4}, full=True, sequence_parallel=True, recompute=True),
    case("Qwen2ForCausalLM", {"dp": 2, "tp": 2}, full=True, zero=3),  # its biases have no dimension to share
    case("Qwen3MoeForCausalLM", {"ep": 2, "tp": 2}, {"mlp_only_layers": [0, 3]}, full=True),
    case("Gemma3ForCausalLM", {"pp": 2, "tp": 2}, full=True, schedule=ONE_F_ONE_B),
    case("GPTNeoXForCausalLM", {"pp": 2, "tp": 2}, full=True, schedule=ONE_F_ONE_B, balance="cost"),
]


@pytest.mark.parametrize(("name", "changes", "shape", "options"), CASES)
def test_a_rank_holds_what_was_estimated(four, name, changes, shape, options):
    held, estimates = zip(*four.run(measure, name, changes, shape, **options))
    assert [own[:3] for own in held] == [own[:3] for own in estimates]
    saved = torch.tensor([[own[3] for own in each] for each in (held, estimates)]).view(2, *shape.values())
    if "ep" in shape:  # the estimate is for an even router, and what one rank gains, another loses
        saved = saved.sum(1 + list(shape).index("ep"))
    assert saved[1].flatten().tolist() == pytest.approx(saved[0].flatten().tolist(), rel=0.1)


@pytest.mark.full
def test_every_family_is_estimated_or_refused():
    refused = {}
    for name in planned_families():
        model = tiny_model(name)
        try:
            estimate = estimate_memory(model.config, Mesh(), tokens=TOKENS)
        except ValueError as error:
            refused[name] = str(error)
            continue
        ids = token_ids(1, TOKENS)
        _, saved = saved_by(model, partial(model, ids, labels=ids, use_cache=False))
        assert estimate.weights == nbytes(model.parameters()), name
        assert estimate.activations == pytest.approx(saved, rel=0.1), name
    assert len(refused) < 0.1 * len(planned_families()), refused


def test_a_70b_model_on_4096_ranks_adds_up_and_draws_no_random_number():
    with torch.device("meta"):
        count = transformers.LlamaForCausalLM(LLAMA_70B).num_parameters()
    before = torch.get_rng_state()
    options = {"tokens": 8192, "dtype": torch.bfloat16}
    assert estimate_memory(LLAMA_70B, Mesh(), **options)[:3] == (2 * count, 2 * count, 12 * count)
    share = estimate_memory(LLAMA_70B, Mesh(dp=512, tp=8), rank=4095, zero=3, **options)
    assert share.weights == pytest.approx(2 * count / 4096, rel=0.001)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_config_that_changes_is_read_again():
    config = tiny_config(transformers.LlamaConfig)
    before = estimate_memory(config, Mesh(), tokens=8).weights
    config.vocab_size += 1
    with torch.no_grad():
        after = estimate_memory(config, Mesh(), tokens=np.int64(8))
    assert after.weights == before + 2 * 4 * config.hidden_size and after.activations > 0


def test_what_cannot_be_estimated_is_refused():
    llama = tiny_config(transformers.LlamaConfig)
    for config, mesh, options, words in [
        (transformers.ViTConfig(), Mesh(), {}, "language models, not a ViTConfig"),
        ("gpt2", Mesh(), {}, "not a str"),
        (llama, Mesh(ep=2), {}, "expert"),
        (llama, Mesh(tp=8), {}, "4 heads cannot be split over 8"),
        (llama, Mesh(pp=9), {}, "4 layers cannot make 9 stages"),
        (llama, Mesh(pp=2), {"schedule": Schedule.gpipe(3, 1)}, "a row per pp rank"),
        (llama, Mesh(), {"zero": 4}, "from 0 to 3"),
        (llama, Mesh(), {"balance": "time"}, '"layers" or "cost"'),
        (llama, Mesh(), {"tokens": 0}, "from 1 up"),
        (tiny_config(transformers.T5Config), Mesh(), {"tokens": 10**9}, "tensors hold up to"),
        (llama, Mesh(cp=2048), {"tokens": 10**6}, "cp up to 1,024"),
        (llama, Mesh(), {"dtype": "int8"}, "such as torch.bfloat16"),
        (transformers.LlamaConfig(num_hidden_layers=50_000), Mesh(), {}, "10,000 layers"),
    ]:
        with pytest.raises(ValueError, match=words):
            estimate_memory(config, mesh, **{"tokens": 8} | options)
        assert world_size() == 1


@pytest.mark.parametrize("mesh", [Mesh(tp=2), pytest.param(Mesh(cp=3), marks=pytest.mark.full)], ids=str)
def test_a_row_too_long_to_dry_run_saves_as_much_for_each_token(mesh):
    config = tiny_config(transformers.GPTNeoXConfig)
    short, long = (estimate_memory(config, mesh, tokens=tokens) for tokens in (1200, 1200 * 10**6))
    assert long[:3] == short[:3]
    assert long.activations == pytest.approx(10**6 * short.activations, rel=1e-4)


def test_a_long_row_is_not_scaled_up_if_attention_saves_every_pair_of_tokens(monkeypatch):
    monkeypatch.setattr("lablib.planner.machinery.limits._MAX_TOKENS", 64)
    with pytest.raises(ValueError, match="grow faster than its rows, so use up to 64 tokens"):
        estimate_memory(tiny_config(transformers.T5Config), Mesh(), tokens=65)


@pytest.mark.full
def test_a_model_of_over_a_thousand_layers_holds_what_its_layers_add_up_to():
    configs = [tiny_config(transformers.GPTNeoXConfig, num_hidden_layers=layers) for layers in (4, 5, 1024)]
    four, five, deep = (estimate_memory(config, Mesh(), tokens=8) for config in configs)
    assert list(deep) == [less + 1020 * (more - less) for less, more in zip(four, five)]


def test_the_widget_has_a_slider_for_each_axis_that_the_mesh_names():
    config = tiny_config(transformers.MixtralConfig)
    explorer = widgets.memory_explorer(config, Mesh(ep=1, cp=2), tokens=128, recompute=True)
    explorer.controls["ep"].value = 4
    mesh = Mesh(dp=1, ep=4, pp=1, cp=2, tp=1)
    total = sum(estimate_memory(config, mesh, tokens=128, recompute=True))
    assert f"{mesh}, ZeRO 0: {widgets.style.format_bytes(total)}" in repr(explorer)
