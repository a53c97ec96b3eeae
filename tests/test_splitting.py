"""Whatever a policy or `split_stages` takes apart keeps all that it did, or is refused while it is still whole."""

import functools
import math
import pickle
import random
from collections import Counter
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_grads, randn, seeded, tiny_neox, token_ids, twin
from test_policies import batch, tiny
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from lablib import (
    Layout,
    Mesh,
    Pipeline,
    Policy,
    Schedule,
    comm,
    full_state_dict,
    layout_of,
    parallelize,
    policy_for,
    rank,
    rules,
    split_stages,
    trace,
    verify,
)

TP = Mesh(tp=2)


def refused(words, model, policy, mesh=TP, split=parallelize):
    before = {name: (type(m), [p.shape for p in m.parameters()]) for name, m in model.named_modules()}
    with pytest.raises(ValueError, match=words):
        split(model, mesh, policy=policy)
    assert before == {name: (type(m), [p.shape for p in m.parameters()]) for name, m in model.named_modules()}


def causal_lm(family, **changes):
    import transformers

    sizes = {
        "vocab_size": 53,
        "hidden_size": 16,
        "intermediate_size": 20,
        "num_hidden_layers": 1,
        "head_dim": 4,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
    config = getattr(transformers, f"{family}Config")(**sizes | changes)
    return seeded(lambda: getattr(transformers, f"{family}ForCausalLM")(config)).eval()


@pytest.mark.parametrize("family", ["Gemma", "Qwen3", "Mistral"])
def test_llamas_table_on_scaled_embeddings_and_norms_over_heads(two, family):
    def run():
        whole, ids = causal_lm(family, sliding_window=16), token_ids(2, 7)
        table = policy_for(tiny("LlamaForCausalLM"))
        split = twin(parallelize(twin(whole), TP, policy=table))
        whole(ids).logits.backward(randn(2, 7, 53))
        logits = split(ids).logits
        with trace() as backward:
            logits.backward(randn(2, 7, 53))
        assert_close(logits, whole(ids).logits)
        assert_same_grads(split, whole, rtol=1e-5, atol=1e-5)  # their norms work in float32
        assert backward.counts == table.preview(whole, TP).backward
        assert_close(pickle.loads(pickle.dumps(split))(ids).logits, logits)

    two.run(run)


def test_a_norm_over_all_heads_is_refused():
    refused(
        "k_norm.weight has a number for each feature",
        causal_lm("Olmo2"),
        policy_for(tiny("LlamaForCausalLM")),
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.width = 4, 16
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down = nn.Linear(16, 20), nn.Linear(20, 16)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def apart(self, x):
        shape = (*x.shape[:-1], self.heads, -1)
        return x.view(shape).transpose(-2, -3)

    def forward(self, x):
        q, k, v = (self.apart(part) for part in self.qkv(self.norm(x)).chunk(3, -1))
        scores = q @ k.mT * self.temperature.exp() / self.width**0.5
        x = x + self.out((scores.softmax(-1) @ v).transpose(-2, -3).flatten(-2))
        return x + self.down(self.up(x).relu())


HEADS = Policy({"0.qkv": rules.Column(heads=4, parts=3), "0.out": rules.Row(heads=4)})


def test_a_table_that_forgets_to_shrink_is_refused():
    model = nn.Sequential(Attention())
    refused(r"shrink=\('heads',\)", model, HEADS)
    refused("self.heads = 4", model, {"0.qkv": rules.Column(parts=3), "0.out": rules.Row()})
    refused("a multiple of 3 heads", model, HEADS | {"0": rules.Attention(heads=3, shrink=("heads",))})
    for name, pattern, words in ("GPT2Model", "*.attn", "split_size"), ("T5Model", "*Attention", "n_heads"):
        model = tiny(name)
        refused(words, model, policy_for(model) | {pattern: rules.Attention()})


def test_heads_that_shrink_or_stay_whole_are_right(two):
    def run():
        whole = seeded(lambda: nn.Sequential(Attention()))
        shrunk = HEADS | {"0": rules.Attention(heads=4, shrink=("heads",))}
        for policy in shrunk, {"0.up": rules.Column(), "0.down": rules.Row()}:
            assert verify(parallelize(twin(whole), TP, policy=policy), whole, randn(2, 5, 16)).passed

    two.run(run)


class Styled(nn.Module):
    """Attention with the three projections in a list, and `apart(self, x)` to cut them into heads."""

    def __init__(self, apart):
        super().__init__()
        self.h, self.d_head, self.length, self.width = 4, 2, 8, 8
        self.settings = SimpleNamespace(n_head=4)
        self.linears = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.apart = MethodType(getattr(Styled, apart), self)

    def by_letters(self, x):
        return x.view(len(x), -1, self.h, self.d_head)

    def by_settings(self, x):
        def cut(t):
            return t.unflatten(-1, (self.settings.n_head, -1))

        return cut(x)

    def by_a_lambda(self, x):
        (y,) = map(lambda t: t.view(len(t), self.length, self.h, -1), [x])  # noqa: C417
        return y

    def by_the_size_of_a_head(self, x):
        return x.view(len(x), self.length, -1, self.d_head)

    def scaled_by_the_width(self, x):
        return self.by_letters(x) / math.sqrt(self.width // self.h)

    def forward(self, x):
        q, k, v = [self.apart(layer(y)).transpose(1, 2) for layer, y in zip(self.linears, (x, x, x))]
        return {"y": self.linears[-1](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))}


def test_heads_are_found_however_the_code_counts_them():
    policy = Policy({"0.linears.[012]": rules.Column(heads=4), "0.linears.3": rules.Row(heads=4)})
    for style in "by_letters", "by_settings", "by_a_lambda":
        refused("will have only its share", nn.Sequential(Styled(style)), policy)
    assert policy.preview(nn.Sequential(Styled("by_the_size_of_a_head")), TP).forward == {"all_reduce": 1}
    policy |= {"0": rules.Attention(heads=4, shrink=("h",))}
    assert policy.preview(nn.Sequential(Styled("by_letters")), TP).forward == {"all_reduce": 1}
    refused("works out a scale", nn.Sequential(Styled("scaled_by_the_width")), policy)


class TiedByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleList([nn.Embedding(8, 4)])

    def table(self):
        return self.body[0].weight

    def forward(self, ids):
        return {"logits": F.linear(self.body[0](ids).to(self.table().dtype), self.table())}


def test_a_parent_that_uses_a_weight_itself_is_refused():
    refused("uses body.0.weight itself", TiedByHand(), {"body.0": rules.Vocab()})
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    refused("uses self_attn.out_proj.weight", layer, {"*out_proj": rules.Row(input_is_split=False)})


def test_a_parent_with_no_source_draws_a_warning():
    names = {"nn": nn}
    exec("class Hidden(nn.Sequential):\n def forward(self, x): return x @ self[0].weight", names)
    with pytest.warns(UserWarning, match="Hidden.forward is not to be had"):
        Policy({"0": rules.Column()}).preview(names["Hidden"](nn.Linear(4, 4)), TP)


def test_torchs_encoder_keeps_off_its_fast_path_and_its_copies_keep_together(two):
    def run():
        layer = functools.partial(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True)
        whole, x = seeded(lambda: nn.TransformerEncoder(layer(), 2)).eval(), randn(2, 5, 16)
        torch.manual_seed(rank())
        split = parallelize(twin(whole), TP, policy={"*linear1": rules.Column(), "*linear2": rules.Row()})
        with torch.no_grad():
            assert_close(split(x), whole(x))
            with pytest.raises(ValueError, match="enable_nested_tensor=False"):
                split(x, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [3]]))
        assert torch.equal(*comm.all_gather(split.train()(x)[None], TP["tp"]))

    two.run(run)


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x * self.weight


class SplitGain(rules.Rule):
    def layouts(self, module, config, axis):
        return {"weight": Layout(axis.mesh, "S0", (8,))}

    def replace(self, module, config, axis, seed):
        new = Gain()
        new.weight = nn.Parameter(module.weight.detach().chunk(axis.size)[axis.index].clone())
        return new


def test_a_rule_of_ones_own_keeps_the_parameter_and_gives_it_its_layout(two):
    def run():
        whole = seeded(lambda: nn.Sequential(nn.Linear(4, 8), Gain(), nn.Linear(8, 4)))
        model, policy = twin(whole), {"0": rules.Column(), "1": SplitGain(), "2": rules.Row()}
        with model[1].register_forward_hook(lambda _, __, y: 2 * y):
            refused("hooks would be lost", model, policy)
        weights = list(model.parameters())
        parallelize(model, TP, policy=policy)
        assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
        assert str(layout_of(twin(model)[1].weight).spec) == "S0"
        assert_close(full_state_dict(model), dict(whole.state_dict()))
        assert verify(model, whole, randn(3, 4)).passed

    two.run(run)


def test_stages_refuse_to_cut_what_runs_once_for_the_whole_model():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    cut = {"mesh": Mesh(pp=2), "split": split_stages, "policy": None}
    refused("forward method of its own", Residual(nn.Linear(2, 2), nn.Linear(2, 2)), **cut)
    for model, name in [
        (tiny_neox(), "gpt_neox"),
        *((tiny("T5ForConditionalGeneration"), n) for n in ("", "encoder", "lm_head")),
    ]:
        model.get_submodule(name).register_forward_hook(lambda _, __, output: output)
        refused("has a hook", model, **cut)


def test_a_model_that_was_cut_does_not_run_as_if_it_were_whole(two):
    def run():
        model, ids = tiny_neox(), token_ids(2, 5)
        pipeline = Pipeline(split_stages(model, Mesh(pp=2)), Schedule.gpipe(2, 2))
        with pytest.raises(ValueError, match="run it by a Pipeline"):
            model(ids)
        if rank() == 0:
            with pytest.raises(ValueError, match="as target="):
                pipeline.stages(0, ids, labels=ids)

    two.run(run)


def test_generate_with_a_static_cache_and_a_chunked_prefill(two):
    def run():
        whole = tiny("LlamaForCausalLM")
        options = {"cache_implementation": "static", "prefill_chunk_size": 2, "max_new_tokens": 4}
        for policy in None, {key: rule for key, rule in policy_for(whole).items() if key != "lm_head"}:
            split = parallelize(twin(whole), TP, policy=policy)
            assert torch.equal(*(model.generate(**batch(whole), **options) for model in (split, whole)))

    two.run(run)


# A random model: layers of drawn classes, with drawn hooks, under drawn rules.


class Scaled(nn.Embedding):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("scale", torch.tensor(3.0))
        self.shift = nn.Parameter(torch.randn(sizes[1]))

    def forward(self, ids):
        return super().forward(ids) * self.scale.to(self.weight.dtype) + self.shift


class Normalised(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) / self.weight.norm()


class Direct(nn.Embedding):
    def forward(self, ids):
        return nn.Embedding.forward(self, ids)


class Named(nn.Linear):
    def describe(self):
        return f"no call gets here, so this may read {self.weight.sum()}"


class Softmaxed(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(-1)


class Centred(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight - self.weight.mean(), self.bias)


class Doubling(nn.Dropout):
    def forward(self, x):
        return 2 * super().forward(x)


class Aliased(nn.Sequential):
    """It calls its layers through a plain list, which `set_submodule` would not update."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.plain = list(layers)

    def forward(self, x):
        return functools.reduce(lambda value, layer: layer(value), self.plain, x)


def centre(x):
    return x - x.mean(-1, keepdim=True) if x.is_floating_point() else x.flip(0)


def each_centred(_, tensors, *more):
    return tuple(None if t is None else centre(t) for t in tensors)


def replace_forward(module):
    module.forward = lambda x: centre(type(module).forward(module, x))


CHANGES = [
    lambda m: m.register_forward_hook(lambda _, __, y: centre(y)),
    lambda m: m.register_forward_hook(lambda _, x, y: y + x[0].sum()),
    lambda m: m.register_forward_pre_hook(each_centred),
    lambda m: m.register_full_backward_pre_hook(each_centred),
    replace_forward,
]
WEIGHT_CHANGES = [
    lambda m: m.register_forward_hook(lambda module, _, y: y * module.weight.std()),
    lambda m: m.weight.is_leaf and m.weight.register_hook(lambda grad: grad / grad.norm()),
    lambda m: "weight" in m._parameters and parametrizations.weight_norm(m),
    lambda m: "weight" in m._parameters and prune.l1_unstructured(m, "weight", 0.5),
    lambda m: m.requires_grad_(False),
]


def drawn_model(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def linear(*sizes):
        return draw.choices([nn.Linear, Named, Softmaxed, Centred], [8, 3, 2, 1])[0](
            *sizes, draw.random() < 0.7
        )

    embedding = draw.choices([nn.Embedding, Scaled, Normalised, Direct], [5, 5, 1, 1])[0](11, 6)
    layers = [
        embedding,
        linear(6, 9),
        nn.Tanh(),
        linear(9, 6),
        draw.choice([nn.Dropout, Doubling])(0.0),
        linear(6, 5),
    ]
    model = draw.choices([nn.Sequential, Aliased], [3, 1])[0](*layers).double()
    for module in [model, *layers]:
        if draw.random() < 0.2:
            draw.choice(CHANGES + WEIGHT_CHANGES * hasattr(module, "weight"))(module)
    gather = draw.random() < 0.4
    policy = {"1": rules.Column(gather_output=gather), "3": rules.Row(input_is_split=not gather)}
    for name, rule in ("0", rules.Vocab()), ("4", rules.Dropout()), ("5", rules.Column(gather_output=True)):
        if draw.random() < 0.6:
            policy[name] = rule
    (
        layers[2]._forward_hooks.clear(),
        layers[2]._forward_pre_hooks.clear(),
        layers[2]._backward_pre_hooks.clear(),
    )
    vars(layers[2]).pop("forward", None)  # the code between a column and its row is the user's affair
    return model, policy, draw.choice([Mesh(tp=4), Mesh(dp=2, tp=2), Mesh(pp=2, tp=2), Mesh(dp=4)])


def right_or_refused(seed):
    (whole, policy, mesh), model = drawn_model(seed), drawn_model(seed)[0]
    ids, upstream = token_ids(4, 3, vocabulary=11), randn(4, 3, 5)
    expected = whole(ids)
    expected.backward(upstream)
    try:
        split = (split_stages if mesh["pp"].size > 1 else parallelize)(model, mesh, policy=policy)
    except ValueError:
        assert_close(model(ids), expected, msg=f"seed {seed} was refused, but not while it was whole")
        return "refused"
    if mesh["pp"].size > 1:
        pipeline = Pipeline(split, Schedule.gpipe(2, 1), lambda y, g: (y * g).sum(), reduction="sum")
        assert pipeline.step(ids, target=upstream) == pytest.approx((expected * upstream).sum().item()), seed
    else:
        assert_close(split(ids), expected, msg=f"seed {seed}")
        split(ids).backward(upstream)
    for name, weight in model.named_parameters():
        want = whole.get_parameter(name).grad
        assert_close(
            weight.grad, want if want is None else layout_of(weight).shard(want), msg=f"seed {seed}: {name}"
        )
    return "right"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 3000), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_drawn_layers_hooks_and_subclasses_are_right_or_refused(four, seeds):
    verdicts = four.run(lambda: [right_or_refused(seed) for seed in seeds])
    assert all(own == verdicts[0] for own in verdicts)
    assert min(Counter(verdicts[0])[verdict] for verdict in ("right", "refused")) > len(seeds) / 4


def test_one_dropout_under_two_names_follows_the_rule_of_each():
    shared = nn.Dropout(0.5)
    policy = {"0": rules.Dropout(split=True), "1": rules.Dropout()}
    model = parallelize(nn.Sequential(shared, shared), Mesh(), policy=policy)
    assert [layer.split for layer in model] == [True, False]


def test_a_model_is_not_walked_once_for_each_dropout():
    class Counting(nn.Sequential):
        walks = 0

        def named_modules(self, *args, **kwargs):
            self.walks += 1
            return super().named_modules(*args, **kwargs)

    def walks(dropouts):
        model = Counting(*(nn.Dropout(0.5) for _ in range(dropouts)))
        return parallelize(model, Mesh(), policy={"*": rules.Dropout()}).walks

    assert walks(20) == walks(2)
