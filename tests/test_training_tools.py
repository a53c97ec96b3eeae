"""Optimisers, clipping, loss scaling and padded batches: the whole model's result, or a complaint."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_grads, randn, seeded, tiny_neox, token_ids, twin
from test_policies import tiny
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lablib import (
    GradScaler,
    Mesh,
    Pipeline,
    Schedule,
    clip_grad_norm_,
    comm,
    full_state_dict,
    no_sync,
    parallelize,
    rank,
    rules,
    shard_batch,
    split_stages,
    trace,
    verify,
)

DP, TP = Mesh(dp=2), Mesh(tp=2)
PAIR = {"0": rules.Column(), "2": rules.Row()}


def mlp():
    return seeded(lambda: nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 4, bias=False)))


def no_warnings():
    return warnings.catch_warnings(action="error", category=UserWarning)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad.sign()


def test_an_optimiser_is_right_or_complains_and_sends_nothing(two):
    def stepped(kind, model):
        model(randn(3, 4)).square().sum().backward()
        with trace() as messages:
            kind(model.parameters()).step()
        assert not messages.events
        return full_state_dict(model)

    def run():
        optim = torch.optim
        for kind in optim.SGD, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.NAdam, optim.Rprop:
            with no_warnings():
                assert_close(stepped(kind, parallelize(mlp(), TP, policy=PAIR)), stepped(kind, mlp()))
        for kind in optim.Muon, optim.Adafactor:
            with pytest.raises(ValueError, match="each matrix as a whole"):
                stepped(kind, parallelize(mlp(), TP, policy=PAIR))
            with no_warnings():
                assert_close(stepped(kind, parallelize(mlp(), DP)), stepped(kind, mlp()))
        with pytest.raises(ValueError, match="LBFGS"):
            optim.LBFGS(split_stages(mlp(), Mesh(pp=2)).parameters()).step(lambda: 0)
        with pytest.warns(UserWarning, match="SignSGD is given blocks"):
            stepped(SignSGD, parallelize(mlp(), TP, policy=PAIR))

    two.run(run)


def test_a_step_on_gradients_that_nothing_has_averaged_draws_a_warning(two):
    class Logged(torch.optim.AdamW):
        def step(self):
            return super().step()

    def run():
        model, head = parallelize(mlp(), DP), nn.Linear(4, 4)
        with no_sync(model):
            model(randn(3, 4)).sum().backward()
        with pytest.warns(UserWarning, match="not been averaged"):
            torch.optim.SGD(model.parameters()).step()
        model(randn(3, 4)).sum().backward()
        with pytest.warns(UserWarning, match="no part of the data-parallel model"):
            torch.optim.SGD([*model.parameters(), *head.parameters()]).step()
        with no_warnings():
            Logged(model.parameters()).step()
            Logged(parallelize(mlp(), TP, policy=PAIR).parameters()).step()

    two.run(run)


def test_ddp_and_fsdp_may_not_span_ranks_that_hold_different_blocks(four):
    def run():
        from torch.distributed.fsdp import fully_shard

        mesh, ddp = Mesh(dp=2, tp=2), nn.parallel.DistributedDataParallel
        model = parallelize(mlp(), mesh, policy=PAIR)
        for wrap in ddp, fully_shard:
            with pytest.raises(ValueError, match="would mix them up"):
                wrap(twin(model))
        wrapped = ddp(model, process_group=mesh.to_device_mesh()["dp"].get_group())
        assert verify(wrapped, mlp(), randn(3, 4)).passed

    four.run(run)


def test_torchs_own_clipping_and_scaling_warn_where_they_see_a_part(two):
    def use(model):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
        scaler.scale(sum(p.sum() for p in model.parameters())).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    def run():
        for model in parallelize(mlp(), TP, policy=PAIR), split_stages(mlp(), Mesh(pp=2)):
            with pytest.warns(UserWarning) as said:
                use(model)
            assert [str(each.message).split()[-1] for each in said] == [
                "lablib.GradScaler.",
                "lablib.clip_grad_norm_.",
            ]
            assert {each.filename for each in said} == {__file__}
        with no_warnings():
            use(parallelize(mlp(), DP)), use(mlp())

    two.run(run)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("staged", [False, True])
def test_all_ranks_skip_a_step_together(two, staged, fused):
    def run():
        whole, x = mlp().float(), randn(4, 4, dtype=torch.float32)
        model = split_stages(twin(whole), Mesh(pp=2)) if staged else parallelize(twin(whole), TP, policy=PAIR)
        scales = []
        for each, scaler in (whole, torch.amp.GradScaler("cpu")), (model, GradScaler()):
            optimizer = torch.optim.AdamW(each.parameters(), fused=fused)

            def loss(y, target, scaler=scaler):
                return scaler.scale(F.mse_loss(y, target))

            for overflow in False, True, False:
                optimizer.zero_grad()
                if each is model and staged:
                    Pipeline(each, Schedule.gpipe(2, 2), loss).step(x, target=x)
                else:
                    loss(each(x), x).backward()
                if overflow and (each is whole or rank() == 0):
                    next(each.parameters()).grad[0, 0] = math.inf
                with no_warnings():
                    scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
        assert scales == [65536, 32768, 32768] * 2
        assert_close(full_state_dict(model), dict(whole.state_dict()))

    two.run(run)


def test_a_stage_with_nothing_to_train_clips_and_scales_with_the_others(two):
    def run():
        whole, x = mlp().float(), randn(4, 4, dtype=torch.float32)
        whole[0].requires_grad_(False)
        stages, scaler = split_stages(twin(whole), Mesh(pp=2)), GradScaler()
        trained = [p for p in stages.parameters() if p.requires_grad]
        optimizer = torch.optim.SGD([{"params": trained}])
        Pipeline(stages, Schedule.gpipe(2, 2), lambda y, t: scaler.scale(F.mse_loss(y, t))).step(x, target=x)
        F.mse_loss(whole(x), x).backward()
        scaler.unscale_(optimizer)
        assert_close(clip_grad_norm_(trained, 0.1).float(), nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
        scaler.step(optimizer), scaler.update()

    two.run(run)


@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("mesh", [Mesh(dp=2, tp=2), Mesh(dp=4)], ids=str)
def test_clipping_over_fsdp(four, mesh, norm_type):
    def run():
        from torch.distributed.fsdp import fully_shard

        whole, x = mlp(), randn(8, 4)
        model = parallelize(twin(whole), mesh, policy=PAIR) if mesh["tp"].size > 1 else twin(whole)
        fully_shard(model, mesh=mesh.to_device_mesh()["dp"])
        assert verify(model, whole, x).passed
        for each, rows in (whole, x), (model, shard_batch(x, mesh)):
            each(rows).square().mean().backward()
        for _ in range(2):  # the second norm shows that the first call clipped
            expected = nn.utils.clip_grad_norm_(whole.parameters(), 0.01, norm_type)
            assert_close(clip_grad_norm_(model, 0.01, norm_type=norm_type), expected)

    four.run(run)


def padded(lengths):
    ids, real = token_ids(len(lengths), 7), torch.arange(7) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(~real, -100)}


LENGTHS = [[7, 6, 2, 3], [7, 5, 3, 0, 0], [0, 0, 7]]  # a replica may have no target at all


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "GPT2LMHeadModel", "LlamaForCausalLM"])
@pytest.mark.parametrize("gather_logits", [True, False])
def test_a_padded_batch_gives_the_whole_batchs_gradients(four, name, gather_logits):
    def run():
        from transformers import BatchEncoding

        mesh, whole = Mesh(dp=2, tp=2), tiny(name)
        model = parallelize(twin(whole), mesh, gather_logits=gather_logits)
        for lengths in LENGTHS:
            expected = whole(**padded(lengths)).loss
            expected.backward()
            with no_warnings():
                loss = model(**shard_batch(BatchEncoding(padded(lengths)), mesh).to("cpu")).loss
                loss.backward()
            assert_close(comm.all_reduce(loss, mesh["dp"], op="mean").float(), expected.float())
        assert_same_grads(model, whole, rtol=1e-5, atol=1e-5)  # transformers' loss is float32

    four.run(run)


LOSSES = {
    "shifted": lambda y, labels: F.cross_entropy(y[:, :-1].reshape(-1, 53), labels[:, 1:].reshape(-1)),
    "weighted": lambda y, labels: nn.CrossEntropyLoss(randn(53).abs(), label_smoothing=0.1)(y.mT, labels),
    "regression": lambda y, labels: F.mse_loss(y[..., 0], labels.double()),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_ones_own_is_weighted_too(two, loss):
    def run():
        whole, everything = seeded(lambda: nn.Embedding(53, 53)), padded(LENGTHS[1])
        model, part = parallelize(twin(whole), DP), shard_batch(everything, DP)
        assert torch.equal(part["input_ids"], everything["input_ids"].split(3)[rank()])
        for each, rows in (whole, everything), (model, part):
            LOSSES[loss](each(rows["input_ids"]), rows["labels"]).backward()
        assert_same_grads(model, whole)

    two.run(run)


def test_labels_that_go_where_they_cannot_be_followed_draw_a_warning(two):
    def run():
        model, part = (
            parallelize(seeded(lambda: nn.Embedding(53, 53)), DP),
            shard_batch(padded(LENGTHS[0]), DP),
        )
        real = part["labels"] != -100
        with pytest.warns(UserWarning, match="one of torch's mean losses"):
            F.cross_entropy(model(part["input_ids"])[real], part["labels"][real]).backward()

    two.run(run)


def test_transformers_own_count_of_the_targets(two):
    def run():
        whole, everything = tiny_neox(), padded(LENGTHS[0])
        model, items = parallelize(twin(whole), DP), (everything["labels"][:, 1:] != -100).sum()
        whole(**everything).loss.backward()
        with no_warnings():
            model(**shard_batch(everything | {"num_items_in_batch": items}, DP)).loss.backward()
        assert_same_grads(model, whole, rtol=1e-5, atol=1e-5)
        with pytest.warns(UserWarning, match="come out too small"):
            model(**shard_batch(everything, DP), num_items_in_batch=items)

    two.run(run)


def test_a_mean_of_unequal_means_draws_a_warning_at_no_extra_message(two):
    def run():
        model = parallelize(tiny_neox().bfloat16(), DP)

        def step(lengths):
            with trace() as messages:
                model(**{key: t.chunk(2)[rank()] for key, t in padded(lengths).items()}).loss.backward()
            assert messages.counts == {"all_reduce": 1}

        with pytest.warns(UserWarning, match="shard_batch"):
            step([7, 6, 7, 5])
        with no_warnings():
            step([7, 3, 5, 5])
        with pytest.warns(UserWarning, match="3 rows do not divide"):
            shard_batch(randn(3, 2), DP)
        part = shard_batch(padded(LENGTHS[0]), DP)
        part["labels"][:, 1] = -100
        with pytest.raises(ValueError, match="changed after shard_batch"):
            model(**part)

    two.run(run)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"input_ids": [[1], [2]]}, "return_tensors"),
        ({"a": randn(2), "b": randn(3)}, "same number"),
        (randn(1), "larger"),
    ],
)
def test_a_batch_that_cannot_be_dealt_out_says_why(batch, words):
    with pytest.raises((TypeError, ValueError), match=words):
        shard_batch(batch, DP)


def test_a_pipeline_weights_its_microbatches_by_their_tokens(four):
    def loss(logits, labels):
        return F.cross_entropy(logits.mT, labels)

    def run():
        mesh, schedule, whole = (
            Mesh(dp=2, pp=2),
            Schedule.one_f_one_b(2, 2),
            tiny_neox(tie_word_embeddings=True),
        )
        stages = split_stages(twin(whole), mesh)
        for lengths in [7, 6, 2, 3], [7, 0, 0, 1, 4], [0, 0, 5, 0]:
            everything, part = padded(lengths), shard_batch(padded(lengths), mesh)
            expected = loss(whole(everything["input_ids"]).logits, everything["labels"])
            expected.backward()
            pipeline = Pipeline(stages, schedule, loss, reduction="tokens")
            with no_warnings():
                assert pipeline.step(part["input_ids"], target=part["labels"]) == pytest.approx(
                    expected.item()
                )
                with torch.no_grad():
                    assert pipeline.step(part["input_ids"], target=part["labels"]) == pytest.approx(
                        expected.item()
                    )
        for name, weight in stages.model.named_parameters():
            assert_close(weight.grad, whole.get_parameter(name).grad)

        for lengths in [7, 3, 7, 3], [7, 7, 3, 3]:  # within a replica, and between them
            part = shard_batch(padded(lengths), mesh)
            with pytest.warns(UserWarning, match='reduction="tokens"'):
                Pipeline(stages, schedule, loss).step(part["input_ids"], target=part["labels"])

        part = shard_batch(padded([7, 2, 7, 2]), mesh)
        shifts = Pipeline(stages, schedule, lambda y, t: loss(y[:, :-1], t[:, 1:]), reduction="tokens")
        with pytest.warns(UserWarning, match="before the step") if mesh["pp"].index else no_warnings():
            shifts.step(part["input_ids"], target=part["labels"])

    four.run(run)


def test_reentrant_checkpoints_send_each_gradient_once(two):
    def run():
        whole = seeded(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))))
        model, x = parallelize(twin(whole), DP), randn(2, 3, 4)
        whole(x).square().mean().backward()

        def two_layers(x, first):
            return model[first + 1](checkpoint(model[first], x, use_reentrant=True))

        y = x[rank()].requires_grad_()
        for first in 0, 2, 4:
            y = checkpoint(two_layers, y, first, use_reentrant=True)
        with trace() as messages:
            y.square().mean().backward()
        assert messages.counts == {"all_reduce": 1}
        assert_same_grads(model, whole)

    two.run(run)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.used(x), self.unused(x)


class First(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0]) if self.training else self.bias.expand_as(pair[0])


def test_an_unused_stage_input_gets_no_gradient_and_no_sync_holds_in_a_pipeline(four):
    def run():
        mesh, x = Mesh(dp=2, pp=2), randn(4, 4)
        for training in True, False:  # in eval mode, the second stage uses none of its inputs
            whole = seeded(lambda: nn.Sequential(Branches(), First(4, 4))).train(training)
            stages, mine = split_stages(twin(whole), mesh), shard_batch(x, mesh)
            pipeline = Pipeline(stages, Schedule.gpipe(2, 2), F.mse_loss)
            with no_sync(stages), trace() as messages:
                pipeline.step(mine, target=mine)
            assert messages.counts["all_reduce"] == 1  # the loss
            pipeline.step(mine, target=mine)
            (2 * F.mse_loss(whole(x), x)).backward()
            for name, weight in stages.model.named_parameters():
                assert_close(weight.grad, whole.get_parameter(name).grad)

    four.run(run)
