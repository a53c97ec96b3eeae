"""People build, move, materialise, freeze, copy and extend a model in any order, before the split and after."""

import gc
import pickle
import random
import warnings
import weakref

import pytest
import torch
from helpers import assert_same_grads, randn, seeded, tiny_neox, twin
from torch import nn
from torch.testing import assert_close

from lablib import (
    ColumnParallelLinear,
    Layout,
    Mesh,
    Pipeline,
    RowParallelLinear,
    Schedule,
    clip_grad_norm_,
    comm,
    full_state_dict,
    layout_of,
    parallelize,
    patterns,
    rank,
    rules,
    save_checkpoint,
    sequence_parallel,
    shard_parameter,
    split_stages,
    verify,
)

DP, TP = Mesh(dp=2), Mesh(tp=2)
POLICY = {"*up": rules.Column(), "*down": rules.Row()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 7), nn.Linear(7, 4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base, nn.Linear(4, 4, dtype=torch.float64)

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def plain_name(model):
    return model.model if hasattr(model, "numbers") else model


class Story:
    """The same steps, done to a model that is split at some point, and to one that stays whole."""

    def __init__(self, seed):
        self.draw, self.seed = random.Random(seed), seed
        self.mesh = self.draw.choice(
            [Mesh(dp=4), Mesh(tp=4), Mesh(dp=2, tp=2), Mesh(tp=2, dp=2), Mesh(pp=2, dp=2), Mesh(pp=2, tp=2)]
        )
        self.staged = self.mesh["pp"].size > 1
        self.whole = seeded(lambda: nn.Sequential(Block(), Block(), Block()), seed)
        self.model, self.is_split, self.optimizers, self.told = twin(self.whole), False, None, []

    def on_both(self, change):
        for model in self.whole, plain_name(self.model):
            change(model)

    def fresh(self, model, make):
        """Once the model is split, each rank draws its own weights, and the first one's must win."""
        own = self.is_split and model is not self.whole and not self.staged
        return seeded(make, len(self.told) + 1000 * rank() * own)

    def split(self):
        self.model = (split_stages if self.staged else parallelize)(self.model, self.mesh, policy=POLICY)
        self.is_split = True

    def copy(self):
        how = self.draw.choice([twin, lambda thing: pickle.loads(pickle.dumps(thing))])
        self.whole, self.model, self.optimizers = how((self.whole, self.model, self.optimizers))

    def move(self):
        self.whole.float().double()
        self.model.float().double()
        for ours, theirs in self.pairs():  # or a tie in the rounding could go two ways
            ours.data.copy_(layout_of(ours).shard(theirs.data))

    def materialise(self):
        for model in self.whole, self.model:
            state = twin(model.state_dict())
            model.to("meta").to_empty(device="cpu").load_state_dict(state)
        self.optimizers = None

    def assign(self):
        for model in self.whole, self.model:
            model.load_state_dict(twin(model.state_dict()), assign=True)
        self.optimizers = None

    def freeze(self):
        word, trained = self.draw.choice(["0.", "1.", "up", "norm", "bias", "."]), self.draw.random() < 0.4
        self.on_both(lambda m: [p.requires_grad_(trained) for n, p in m.named_parameters() if word in n])

    def extend(self):
        how = self.draw.choice(["adapt", "replace"] + ["append", "insert", "wrap"] * (not self.staged))
        self.told.append(how)

        def change(model):
            blocks = [m for m in model.modules() if isinstance(m, Block)]
            if self.staged:  # only the first block's stage has it
                blocks = [m for name, m in model.named_modules() if name == "0" and isinstance(m, Block)]
            if how == "adapt" and blocks:
                blocks[0].norm = self.fresh(model, lambda: Adapted(nn.Identity())).requires_grad_()
            elif how == "replace" and blocks:
                blocks[0].norm = self.fresh(model, lambda: nn.Linear(4, 4))
            elif how in ("append", "insert"):
                model.insert(len(model) if how == "append" else 0, self.fresh(model, lambda: nn.Linear(4, 4)))

        self.on_both(change)
        if how == "wrap":
            self.whole, self.model = (
                nn.Sequential(m, self.fresh(m, lambda: nn.Linear(4, 4))) for m in (self.whole, self.model)
            )
        self.optimizers = None
        with torch.enable_grad():  # the first call makes the new layers equal
            self.is_split and not self.staged and self.model(randn(1, 4))

    def make_optimizers(self):
        kind = self.draw.choice([torch.optim.Adagrad, torch.optim.AdamW])
        self.optimizers = [kind(m.parameters(), lr=0.01, eps=1e-3) for m in (self.whole, self.model)]

    def pairs(self):
        return [(p, self.whole.get_parameter(name)) for name, p in plain_name(self.model).named_parameters()]

    def train(self):
        if not any(p.requires_grad for p in self.whole.parameters()):
            return
        if self.optimizers is None:
            self.make_optimizers()
        x = randn(8, 4, seed=len(self.told))
        mine = x.chunk(self.mesh["dp"].size)[self.mesh["dp"].index] if self.is_split else x
        self.whole.zero_grad(), self.model.zero_grad()
        nn.functional.mse_loss(self.whole(x), x.sin()).backward()
        if self.is_split and self.staged:
            Pipeline(self.model, Schedule.one_f_one_b(2, 2), nn.functional.mse_loss).step(
                mine, target=mine.sin()
            )
        else:
            nn.functional.mse_loss(self.model(mine), mine.sin()).backward()
        assert_close(
            clip_grad_norm_(self.model, 0.5), nn.utils.clip_grad_norm_(self.whole.parameters(), 0.5).double()
        )
        for optimizer in self.optimizers:
            optimizer.step()

    def tell(self):
        steps = self.draw.choices(
            [
                "copy",
                "move",
                "materialise",
                "assign",
                "freeze",
                "extend",
                "make_optimizers",
                "train",
                "train",
            ],
            k=9,
        )
        steps.insert(self.draw.randrange(6), "split")
        try:
            for step in [*steps, "train"]:
                self.told.append(step)
                getattr(self, step)()
            assert_close(full_state_dict(self.model), dict(self.whole.state_dict()))
        except Exception as error:
            error.add_note(f"seed {self.seed} on {self.mesh}: {self.told}")
            raise


# In parts, since all in one test would come near its time limit on 2 cores.
MANY = [pytest.param(range(first, first + 240), marks=pytest.mark.full) for first in range(60, 1500, 240)]


@pytest.mark.parametrize("seeds", [range(60), *MANY], ids=str)
def test_any_order_of_steps_gives_the_result_of_one_process(four, seeds):
    four.run(lambda: [Story(seed).tell() for seed in seeds])


def test_a_new_layer_is_averaged_though_the_model_is_frozen_and_never_called(two):
    def run():
        whole = seeded(lambda: nn.ModuleDict({"old": nn.Linear(4, 4).requires_grad_(False)}))
        model, x = parallelize(twin(whole), DP), randn(2, 3, 4)
        for each, rows in (whole, x), (model, x[rank()]):
            each["new"] = seeded(lambda: nn.Linear(4, 4))
            each.new(each.old(rows)).square().mean().backward()
        assert_same_grads(model.new, whole.new)

        model["unequal"] = seeded(lambda: nn.Linear(4, 4), seed=rank())
        with pytest.raises(ValueError, match="unequal.weight joined the model"):
            model.unequal(x).sum().backward()

    two.run(run)


def test_a_head_on_a_part_of_a_sharded_model_is_averaged_and_a_stray_part_is_refused(two):
    def run():
        whole, x = seeded(lambda: nn.Sequential(Block(), Block())), randn(4, 4)
        model = parallelize(twin(whole), DP)
        ours, theirs = (nn.Sequential(m[0], seeded(lambda: nn.Linear(4, 2))) for m in (model, whole))
        assert verify(ours, theirs, x).passed
        with pytest.raises(ValueError, match="copy of a part"):
            twin(model[0])(x).sum().backward()
        assert verify(parallelize(twin(model[0]), DP), whole[0], x).passed
        with pytest.raises(ValueError, match="taken out"):
            model.pop(1)(x).sum().backward()

    two.run(run)


def test_a_shared_activation_function_does_not_make_another_model_parallel(two):
    def run():
        activation = nn.Tanh()
        parallelize(nn.Sequential(nn.Linear(2, 2), activation), DP)
        return layout_of(nn.Sequential(activation, nn.Linear(2, 2))[1].weight).mesh

    assert two.run(run) == [Mesh()] * 2


def test_a_model_that_was_split_with_no_weights_is_initialised_or_refused(four):
    def run():
        mesh, x = Mesh(dp=2, tp=2), randn(3, 4)
        with torch.device("meta"):
            model = Block().double()
        model = parallelize(model, mesh, policy=POLICY).to_empty(device="cpu")
        model.norm.reset_parameters()
        with pytest.raises(ValueError, match="up.weight has no values yet"):
            model(x)
        whole = Block().double()
        for each in model, whole:
            torch.manual_seed(0 if each is whole else mesh["dp"].index)
            for layer in each.children():
                layer.reset_parameters()
        model(x)  # which gives every replica the first one's values
        assert verify(model, whole, x).passed

    four.run(run)


def test_an_old_graph_and_old_gradients_and_moments_survive_the_split(two, tmp_path):
    def run():
        whole, x = seeded(Block), randn(3, 4)
        model = twin(whole)
        losses = [m(x).sum() for m in (model, whole)]
        for loss in losses:
            loss.backward()
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=3)
        parallelize(model, TP, policy=POLICY)
        save_checkpoint(tmp_path, model, optimizer)
        assert optimizer.state[model.up.weight]["sum"].tolist() == [[3] * 4] * (4 - rank())
        for each in model, whole:
            each(x).square().sum().backward()
        assert_same_grads(model, whole)

    two.run(run)


class Gain(nn.Module):
    def __init__(self, weight, axis=None):
        super().__init__()
        self.weight, self.axis = weight, axis

    def forward(self, x):
        weight = self.weight
        return x * (patterns.gather_fwd_reducescatter_bwd(weight, self.axis, dim=0) if self.axis else weight)


def gated(mesh, gain):
    up, down = seeded(lambda: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)))
    if mesh:
        up, down = (
            ColumnParallelLinear.from_linear(up, mesh["tp"]),
            RowParallelLinear.from_linear(down, mesh["tp"]),
        )
    return nn.Sequential(up, Gain(gain), down)


def test_a_parameter_of_ones_own_keeps_its_block_and_gets_its_sums(four):
    def run():
        mesh, x = Mesh(dp=2, tp=2), randn(3, 4)
        whole = gated(None, nn.Parameter(randn(6)))
        model = twin(gated(mesh, shard_parameter(randn(6), Layout(mesh, "S1", (6,)))))
        state = twin(model.state_dict())
        model.to("meta").to_empty(device="cpu").load_state_dict(state)
        assert verify(parallelize(model, mesh), whole, x).passed
        assert_close(full_state_dict(model), dict(whole.state_dict()))

        over_dp = Gain(shard_parameter(randn(4), Layout(Mesh(dp=4), "S0", (4,))), Mesh(dp=4)["dp"])
        assert verify(parallelize(over_dp, Mesh(dp=4)), Gain(nn.Parameter(randn(4))), x).passed

    four.run(run)


def test_a_block_with_no_layout_is_not_taken_for_a_copy(two):
    def run():
        with pytest.raises(ValueError, match="1.weight has other values.*shard_parameter"):
            parallelize(gated(TP, nn.Parameter(randn(3, seed=rank()))), TP)
        with pytest.raises(ValueError, match="another shape.*shard_parameter"):
            parallelize(gated(TP, nn.Parameter(randn(1 + rank()))), TP)
        with pytest.warns(UserWarning, match="first one's values"):
            parallelize(gated(TP, nn.Parameter(randn(1, seed=rank()))), TP)

    two.run(run)


def test_an_adapter_around_a_split_layer_draws_a_warning(two):
    def run():
        model = parallelize(Block().double(), TP, policy=POLICY)
        model.up = Adapted(model.up)
        model.up.adapter = nn.Linear(4, len(model.up.base.weight[:3]), dtype=torch.float64)
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(UserWarning, match="up adds whole weights"),
        ):
            model(randn(2, 4))

    two.run(run)


def test_changes_that_need_the_whole_weight_are_refused(two):
    def run():
        model = parallelize(tiny_neox(), TP)
        model.extra = nn.Linear(48, 53, bias=False).double()
        for change, words in [
            (lambda: nn.utils.parametrizations.weight_norm(model.lm_head), "cannot be removed"),
            (lambda: setattr(model.lm_head, "weight", nn.Parameter(randn(53, 48))), "Resize and tie"),
            (lambda: setattr(model.extra, "weight", model.gpt_neox.embed_in.weight), "Resize and tie"),
            (lambda: model.add_module("other", ColumnParallelLinear(2, 2, DP["dp"])), "another mesh"),
            (lambda: shard_parameter(randn(2), Layout(TP, "R+P0", (2,))), "cannot owe a sum"),
        ]:
            with pytest.raises(ValueError, match=words):
                change()

    two.run(run)


def test_sequence_parallelism_sums_what_is_there_now_and_only_copies(two):
    def run():
        whole, axis, x = (
            seeded(lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4))),
            TP["tp"],
            randn(6, 4),
        )
        column = ColumnParallelLinear.from_linear(whole[1], axis, sequence_dim=0)
        row = RowParallelLinear.from_linear(whole[2], axis, sequence_dim=0)
        model = sequence_parallel(nn.Sequential(twin(whole[0]), column, row), axis)
        for each, rows in (whole, x), (model, x.chunk(2)[rank()]):
            each.append(seeded(lambda: nn.Linear(4, 4)))
            each(rows).square().sum().backward()
        assert_same_grads(model, whole)

    two.run(run)


def test_a_tied_weight_that_is_frozen_or_replaced_on_one_stage_is_refused(two):
    def run():
        stages = split_stages(tiny_neox(tie_word_embeddings=True), Mesh(pp=2))
        stages.model.gpt_neox.embed_in.requires_grad_(False)
        with pytest.raises(ValueError, match="frozen on only some"):
            Pipeline(stages, Schedule.gpipe(2, 1), lambda y, _: y.sum()).step(torch.ones(1, 3).long())
        stages.requires_grad_().load_state_dict(
            {k: t + rank() for k, t in stages.state_dict().items()}, assign=True
        )
        with pytest.raises(ValueError, match="replaced by different values"):
            Pipeline(stages, Schedule.gpipe(2, 1), lambda y, _: y.sum()).step(torch.ones(1, 3).long())

    two.run(run)


def test_a_dropout_that_is_added_later_keeps_the_copies_equal(two):
    def run():
        model = parallelize(nn.Sequential(Block().double()), TP, policy=POLICY)
        model.extend([nn.Dropout(0.5), nn.Dropout1d(0.5)])
        torch.manual_seed(rank())
        assert torch.equal(*comm.all_gather(model(randn(40, 4))[None], TP["tp"]))

    two.run(run)


def test_one_replica_can_evaluate_alone_and_a_dropped_model_is_freed(two):
    def run():
        model = parallelize(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double(), DP)
        with pytest.warns(UserWarning, match="batch norm sees only its own rows"):
            model(randn(3, 4)).sum().backward()
        with warnings.catch_warnings(action="error"):
            model.eval()(randn(3, 4)).sum().backward()
        if rank() == 0:
            with torch.no_grad():
                twin(model).append(nn.Linear(4, 4).double())(randn(3, 4))
        weight = weakref.ref(model[0].weight)
        del model
        gc.collect()
        assert weight() is None

    two.run(run)
