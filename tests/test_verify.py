"""`verify` passes what is right, and names the place and the cause of what is wrong."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import randn, seeded, tiny_neox, token_ids, twin
from test_policies import MODELS, batch, tiny
from torch import nn
from torch.testing import assert_close

from lablib import (
    ColumnParallelLinear,
    Layout,
    Mesh,
    Pipeline,
    RowParallelLinear,
    Schedule,
    Stages,
    T5Masks,
    comm,
    load_sharded,
    parallelize,
    patterns,
    rank,
    rules,
    sequence_parallel,
    shard_parameter,
    solve,
    split_stages,
    verify,
)

TP = Mesh(tp=2)
AXIS = TP["tp"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


def blocks():
    return seeded(lambda: nn.Sequential(Block(), Block(), Block()))


def by_hand(whole, axis=AXIS):
    split = twin(whole)
    for block in split:
        block.up = ColumnParallelLinear.from_linear(block.up, axis)
        block.down = RowParallelLinear.from_linear(block.down, axis)
    return split


class Layer(nn.Module):
    """A column or row layer, with `forward(x, weight, bias)` of the test's choosing."""

    def __init__(self, like, function):
        super().__init__()
        self.weight, self.bias, self.function = like.weight, like.bias, function

    def forward(self, x):
        return self.function(x, self.weight, self.bias)


def finish(y):
    return patterns.allreduce_fwd_identity_bwd(y, AXIS)


def hand_out(x):
    return patterns.identity_fwd_allreduce_bwd(x, AXIS)


def layer_with(name, function):
    return lambda block: setattr(block, name, Layer(getattr(block, name), function))


def wrong_block(block):
    block.up.weight.data = comm.send_recv(block.up.weight.data, AXIS, dst=1 - rank(), src=1 - rank())


def drift(name, by):
    return lambda block: block.norm.get_parameter(name).data.add_(by * rank())


def softmax_in_the_parent(block):
    block.forward = lambda x: x + block.down(block.up(block.norm(x)).softmax(-1))


def own_masks(block):
    block.forward = lambda x: x + F.dropout(Block.forward(block, x) - x, 0.5, block.training)


def prelu(block):
    block.act = nn.PReLU().double()


def softmax(block):
    block.act = nn.Softmax(-1)


# name: (what both models get, what only the split one gets, the first that differs, words of the cause)
BUGS = {
    "no sum": (None, layer_with("down", lambda x, w, b: F.linear(x, w, b / 2)), "1.down", "is still owed"),
    "no sum, and a bias": (None, layer_with("down", F.linear), "1.down", "is still owed"),
    "bias twice": (None, layer_with("down", lambda x, w, b: finish(F.linear(x, w, b))), "1.down", "a bias"),
    "mean for sum": (
        None,
        layer_with("down", lambda x, w, b: finish(F.linear(x, w, b / 2)) / 2),
        "1.down",
        "divided by the number of ranks",
    ),
    "no sum going back": (None, layer_with("up", F.linear), "1.up", "is still owed"),
    "sum both ways": (
        None,
        layer_with("down", lambda x, w, b: hand_out(finish(F.linear(x, w))) + b),
        "1.down.weight",
        "multiplied by the number of ranks",
    ),
    "plain comm call": (
        None,
        layer_with("down", lambda x, w, b: comm.all_reduce(F.linear(x, w), AXIS) + b),
        "1.down.weight",
        "plain comm call",
    ),
    "wrong block": (None, wrong_block, "1.up.weight", "has the rows of rank 1"),
    "drift": (None, drift("bias", 0.1), "1.norm.bias", "drifted"),
    "slight drift from zero": (None, drift("bias", 1e-9), "1.norm.bias", "drifted"),
    "slight drift": (None, drift("weight", 1e-6), "1.norm.weight", "last digits"),
    "softmax of a block": (softmax, None, "1.act", "is wrong in"),
    "softmax in the parent": (softmax_in_the_parent, softmax_in_the_parent, "1.down", "before the call"),
    "whole weight on a block": (prelu, None, "1.act.weight", "is still owed"),
    "summed though not split": (
        None,
        lambda block: sequence_parallel(block.norm, AXIS),
        "1.norm.",
        "2 times too large",
    ),
    "a mask each": (own_masks, own_masks, "1", "own random numbers"),
    "lost bias": (None, lambda block: setattr(block.down, "bias", None), "1.down.bias", "Only one"),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named_with_its_cause(two, bug, dtype):
    for_both, for_split, first, words = BUGS[bug]

    def run():
        whole = blocks()
        if for_both:
            for_both(whole[1])
        split = by_hand(whole.to(dtype))
        if for_split:
            for_split(split[1])
        torch.manual_seed(rank())
        return verify(split, whole, randn(5, 6, dtype=dtype))

    found, other = two.run(run)
    assert found == other and not found.passed and not found
    assert found.first == first or (first.endswith(".") and found.first.startswith(first))
    assert words in found.cause and found.first in repr(found)


def test_different_inputs_a_missing_average_and_the_slightest_drift(four):
    def run():
        mesh, whole = Mesh(dp=2, tp=2), blocks()
        split, x = by_hand(whole, mesh["tp"]), randn(5, 6)
        not_averaged = verify(split, whole, x)
        parallelize(split, mesh)
        assert verify(split, whole, randn(5, 6, seed=mesh["dp"].index)).passed
        inputs = verify(split, whole, randn(5, 6, seed=rank()))
        split[2].up.weight.data += 1e-12 * (rank() == 3)
        return not_averaged, inputs, verify(split, whole, x)

    for not_averaged, inputs, drifted in four.run(run):
        assert not_averaged.first.startswith("2.down.") and "mean over mesh axis 'dp'" in not_averaged.cause
        assert inputs.first == "(inputs)" and "different inputs" in inputs.cause
        assert drifted.first == "2.up.weight" and "drifted" in drifted.cause


@pytest.mark.parametrize(("name", "changes"), [*MODELS, ("neox", {})], ids=lambda value: str(value)[:26])
def test_every_policy_that_we_ship_passes_in_every_dtype(four, name, changes):
    def run():
        for dtype, mesh in [
            (torch.float64, Mesh(tp=4)),
            (torch.float32, Mesh(dp=2, tp=2)),
            (torch.float16, Mesh(tp=4)),
            (torch.bfloat16, Mesh(dp=2, tp=2)),
        ]:
            whole = (tiny_neox() if name == "neox" else tiny(name, **changes)).to(dtype).train()
            inputs, has_a_head = batch(whole), hasattr(whole, "lm_head")
            if has_a_head:
                inputs["labels"] = inputs.get("decoder_input_ids", inputs["input_ids"])
            split = parallelize(twin(whole), mesh, gather_logits=not has_a_head or mesh["dp"].size == 1)
            found = verify(split, whole, **inputs)
            assert found.passed and found.first is None, (dtype, found)

    four.run(run)


def test_both_models_are_left_as_they_were_found(two):
    def run():
        whole = seeded(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5), Block()))
        split = parallelize(twin(whole), TP, policy={"*.up": rules.Column(), "*.down": rules.Row()})
        whole[2].norm.requires_grad_(False)
        split(randn(5, 6)).sum().backward()
        split.load_state_dict(whole[:1].state_dict(), strict=False)

        def state():
            weights = [
                (p.clone(), twin(p.grad), p.requires_grad) for m in (split, whole) for p in m.parameters()
            ]
            others = [
                [b.clone() for b in m.buffers()] + [each.training for each in m.modules()]
                for m in (split, whole)
            ]
            hooks = [
                len(m._forward_hooks) + len(m._forward_pre_hooks)
                for m in (*split.modules(), *whole.modules())
            ]
            return weights, others, hooks, torch.get_rng_state(), split[1].stream.state[1]

        before = state()
        with torch.no_grad():
            assert verify(split, whole, randn(5, 6)).passed
        assert_close(state(), before, rtol=0, atol=0)

    two.run(run)


class Tokens(nn.Module):
    """Takes whole inputs, and keeps this rank's tokens."""

    def forward(self, x):
        return patterns.split_fwd_gather_bwd(x, AXIS, dim=0)


class Fused(nn.Module):
    """Plain slices, which carry no layout, in a module whose child hands on a sum still owed."""

    def __init__(self, block):
        super().__init__()
        self.norm, self.up, self.act, self.down = twin(block).children()
        mine = slice(4 * rank(), 4 * rank() + 4)
        self.up.weight, self.up.bias = nn.Parameter(self.up.weight[mine]), nn.Parameter(self.up.bias[mine])
        self.down.weight = nn.Parameter(self.down.weight[:, mine])
        self.down.forward = lambda x: F.linear(x, self.down.weight)

    def forward(self, x):
        return x + finish(self.down(self.act(self.up(hand_out(self.norm(x)))))) + self.down.bias


def test_models_made_by_hand_and_split_outputs(two):
    def run():
        whole, x = blocks(), randn(5, 6)
        fused = nn.Sequential(*map(Fused, whole))
        assert verify(fused, whole, x).passed
        fused[2].act = nn.ReLU()
        assert verify(fused, whole, x).first == "2.act"

        qkv = seeded(lambda: nn.Linear(6, 18))
        assert verify(ColumnParallelLinear.from_linear(qkv, AXIS, parts=3, heads=3), qkv, x).passed

        norm, up, act, down = whole[0].children()
        layers = [
            ColumnParallelLinear.from_linear(up, AXIS, sequence_dim=0),
            act,
            RowParallelLinear.from_linear(down, AXIS, sequence_dim=0),
        ]
        plain = nn.Sequential(norm, up, act, down)
        assert verify(nn.Sequential(Tokens(), sequence_parallel(twin(norm), AXIS), *layers), plain, x).passed
        forgot = verify(nn.Sequential(Tokens(), twin(norm), *layers), plain, x)
        assert forgot.first.startswith("0.") and "still owed" in forgot.cause

        gain = Layer(twin(norm), lambda x, w, b: patterns.split_fwd_gather_bwd(x, AXIS, dim=1) * w + b)
        gain.weight, gain.bias = (shard_parameter(p, Layout(TP, "S0", (6,))) for p in norm.parameters())
        assert verify(gain, Layer(norm, lambda x, w, b: x * w + b), x).passed
        assert verify(solve(whole, (x,), Mesh(2), flops=1e3).apply(whole), whole, x).passed

    two.run(run)


def test_pipeline_stages(four):
    def run():
        mesh, ids = Mesh(pp=2, tp=2), token_ids(2, 7)
        whole = tiny_neox(num_hidden_layers=4, tie_word_embeddings=True)
        schedule = Schedule.interleaved(2, 2)
        stages = split_stages(twin(whole), mesh, schedule=schedule, gather_logits=False)
        assert verify(Pipeline(stages, schedule), whole, **batch(whole), labels=ids).passed
        if mesh["pp"].index == 1:
            stages.model.gpt_neox.layers[1].mlp.act = nn.ReLU()
        assert verify(stages, whole, ids).first == "gpt_neox.layers.1.mlp.act"

        t5 = tiny("T5ForConditionalGeneration").train()
        masks = T5Masks.from_lengths([7, 4], [5, 3])._asdict()
        for each in mesh, Mesh(pp=4), Mesh(dp=2, pp=2):
            stages = split_stages(twin(t5), each)
            assert verify(stages, t5, **batch(t5)).passed
            assert verify(stages, t5, ids, decoder_input_ids=token_ids(2, 5), **masks).passed

        whole, number = blocks(), mesh["pp"].index
        mine = by_hand(whole, mesh["tp"])[slice(2) if number == 0 else slice(2, 3)]
        for module in mine, nn.Sequential(*mine):  # with the whole model's names, and without
            assert verify(Stages({number: module}, mesh), whole, randn(4, 6)).passed
        if number == 0:
            mine[1].up = Layer(mine[1].up, F.linear)
        found = verify(Stages({number: mine}, mesh), whole, randn(4, 6))
        assert found.first == "1.up" and "sum over mesh axis 'tp'" in found.cause

    four.run(run)


def test_a_whole_model_that_is_no_oracle_is_refused(two):
    def run():
        whole, x = blocks(), randn(5, 6)
        split = by_hand(whole)
        for other, words in [
            (split, "must be unsharded"),
            (seeded(lambda: nn.Sequential(Block(), Block(), Block()), seed=rank()), "manual_seed"),
        ]:
            with pytest.raises(ValueError, match=words):
                verify(split, other, x)
        with pytest.raises(ValueError, match="has NaN"):
            verify(split, whole, x * torch.nan)

    two.run(run)


@pytest.mark.parametrize(
    "name",
    [
        "EleutherAI/pythia-14m",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in (
                "EleutherAI/pythia-70m",
                "google-t5/t5-small",
                "google/flan-t5-small",
                "openai-community/gpt2",
                "HuggingFaceTB/SmolLM2-135M-Instruct",
            )
        ),
    ],
)
def test_real_weights_pass_in_float32_until_a_bug_is_planted(two, name):
    def run():
        from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

        auto = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
        whole, split = auto.from_pretrained(name, dtype=torch.float32), load_sharded(name, TP)
        ids = AutoTokenizer.from_pretrained(name)("The house is wonderful, and so is its garden.").input_ids
        ids = torch.tensor([ids])
        found = verify(split, whole, ids, labels=ids)
        assert found.passed, found
        columns = [pair for pair in split.named_modules() if isinstance(pair[1], ColumnParallelLinear)]
        planted, layer = columns[len(columns) // 2]
        layer.axis = TP[()]  # so it no longer sums the gradient of its input
        assert verify(split, whole, ids, labels=ids).first == planted

    two.run(run)


class TwoPaths(nn.Module):
    """Its second input makes only its second output."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Block(), Block()

    def forward(self, x, y):
        return self.first(x), self.second(y)


class AroundTwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.paths, self.after = nn.Linear(6, 6), TwoPaths(), nn.Linear(6, 6)

    def forward(self, x):
        x, y = self.paths(x, self.before(x))
        return x + self.after(y)


@pytest.mark.parametrize("planted", ["paths.second.up", "paths.second.down"])
def test_a_right_first_tensor_does_not_hide_a_wrong_second_one(two, planted):
    def run():
        whole = seeded(AroundTwoPaths)
        split = parallelize(twin(whole), TP, policy={"*.up": rules.Column(), "*.down": rules.Row()})
        split.get_submodule(planted).axis = TP[()]  # so it no longer sums
        assert verify(split, whole, randn(5, 6)).first == planted

    two.run(run)


class Noisy(nn.Module):
    """It is random in eval mode too, masks a column, and returns an object."""

    def forward(self, x):
        masked = (x + torch.randn_like(x)).masked_fill(torch.arange(6) == 0, -1e9)
        return SimpleNamespace(logits=masked)


def test_noise_masks_buffers_and_objects(two):
    def run():
        whole, x = seeded(lambda: nn.Sequential(Block(), nn.BatchNorm1d(6), Noisy())).eval(), randn(5, 6)
        split = parallelize(twin(whole), TP, policy={"*.up": rules.Column(), "*.down": rules.Row()})
        assert verify(split, whole, x).passed
        with split[2].register_forward_hook(lambda _, __, y: SimpleNamespace(logits=y.logits + rank())):
            assert verify(split, whole, x).first == "2"
        split[1].running_mean += rank()
        assert verify(split, whole, x).first == "1.running_mean"
        split[0].norm.bias = nn.Parameter(split[0].norm.bias + rank())  # a call would make these equal again
        assert "drifted" in verify(split, whole, x).cause and split[0].norm.bias[0] == rank()

    two.run(run)


def test_a_small_error_is_no_rounding_and_an_overflow_is_not_excused_by_float64(two):
    def run():
        whole = blocks().float()
        split, x = by_hand(whole), randn(5, 6, dtype=torch.float32)
        split[1].up.register_forward_hook(lambda _, __, y: y * 1.003)
        assert verify(split, whole, x).first == "1.up"
        split = by_hand(whole.half())
        split[1].act.register_forward_hook(lambda _, __, y: y * 1e6 / 1e6)
        found = verify(split, whole, x.half())
        assert found.first == "1.act" and "infinity" in found.cause
        assert {p.dtype for model in (split, whole) for p in model.parameters()} == {torch.float16}

    two.run(run)
