"""ZeRO's three stages, `ShardedOptimizer`, and the buckets that overlap with the backward pass."""

import copy
import gc
import pickle
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from combinations import ADAM, OneProcess, Run, assert_same_weights, padded_batch, tiny, two_steps
from helpers import randn, seeded, token_ids
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lablib import (
    GradScaler,
    Mesh,
    ShardedOptimizer,
    clip_grad_norm_,
    comm,
    export_pretrained,
    full_state_dict,
    load_checkpoint,
    load_sharded,
    no_sync,
    parallelize,
    rank,
    ring_cost,
    save_checkpoint,
    shard_batch,
    trace,
    verify,
)
from lablib.layers.machinery.share_tables import ShareTable, join
from lablib.sharding.shares import Cut, gradient_layout

DP = Mesh(dp=2)
STAGES = [0, 1, 2, 3]


def wide(layers=6):
    """Large enough for several buckets."""
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(layers))
    return seeded(lambda: nn.Sequential(*blocks))


def rows(seed=0, width=256):
    return randn(4, width, seed=seed)


def own(x):
    return x.chunk(2)[rank()]


def assert_same_grads(split, whole):
    for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert_close(
                ours.grad, gradient_layout(ours).shard(theirs.grad), msg=lambda text, n=name: f"{n}: {text}"
            )


def backward_both(split, whole, x):
    split(own(x)).square().mean().backward()
    whole(x).square().mean().backward()


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("ranks", [2, 3])
def test_two_steps_match_one_process(clusters, ranks, zero):
    clusters(ranks).run(two_steps, "llama", Mesh(dp=ranks), {"zero": zero})


@pytest.mark.parametrize("zero", STAGES)
def test_bytes_sent_and_held_are_the_courses(two, zero):
    def check():
        whole = wide()
        size = sum(p.nbytes for p in whole.parameters())
        model = parallelize(whole, DP, zero=zero)
        optimizer = ShardedOptimizer(model, torch.optim.Adam)
        with trace() as messages:
            model(own(rows())).sum().backward()
            optimizer.step()
        sent = sum(ring_cost(event.op, event.nbytes, 2)[1] for event in messages.events)
        extra = sent - (3 if zero == 3 else 2) * size / 2
        assert 0 <= extra <= 8 * 2 * 12, "no more than a flag for each weight, and a tag for each gather"
        moments = [t for state in optimizer.state.values() for t in state.values() if t.ndim]
        assert sum(t.nbytes for t in moments) == 2 * size / (2 if zero else 1)
        assert sum(p.grad.nbytes for p in model.parameters()) == size / (2 if zero else 1)
        assert sum(p.untyped_storage().nbytes() for p in model.parameters()) == size / (2 if zero == 3 else 1)

    two.run(check)


@pytest.mark.parametrize("zero", STAGES)
def test_messages_start_before_the_backward_pass_ends(two, zero):
    def check():
        model = parallelize(wide(), DP, zero=zero)
        x = own(rows()).requires_grad_()
        seen = {}
        with trace() as messages:
            model[0].register_forward_hook(lambda *_: seen.update(forward=messages.counts))
            x.register_hook(lambda _: seen.update(backward=messages.counts, nbytes=messages.nbytes))
            model(x).sum().backward()
        assert seen["backward"]["reduce_scatter" if zero else "all_reduce"] >= 2
        assert seen["nbytes"] >= 4 * wide()[0][0].weight.nbytes / (2 if zero == 3 else 1), (
            "four of the six layers"
        )
        assert seen["forward"] == ({"all_gather": 2} if zero == 3 else {}), "the next layer's is on its way"

    two.run(check)


def test_a_norm_that_is_defined_last_and_used_first_holds_up_no_bucket(two):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = wide()
            self.norm = nn.LayerNorm(256, dtype=self.body[0][0].weight.dtype)

    def check():
        model = parallelize(Layer(), DP)
        normed = model.norm(own(rows()))
        sent = []
        with trace() as messages:
            normed.register_hook(lambda _: sent.append(messages.nbytes))
            model.body(normed).sum().backward()
        assert sent[0] >= 2 * model.body[0][0].weight.nbytes

    two.run(check)


@pytest.mark.parametrize("mode", ["plain", "frozen", "recompute", "reentrant", "hooks"])
def test_stage_3_holds_two_layers_at_most(two, mode):
    def check():
        model = parallelize(wide(), DP, zero=3).requires_grad_(mode != "frozen")
        storages = []
        most = [0]

        def count(*_):
            most[0] = max(most[0], len({id(ref()) for ref in storages if ref() is not None}))

        def watch(layer, x, y):
            storages.append(weakref.ref(layer.weight.untyped_storage()))
            count()
            if y.requires_grad:
                y.register_hook(count)

        for block in model:
            block[0].register_forward_hook(watch)
        x = own(rows()).requires_grad_()
        gc.disable()  # the memory must come back at once
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
                if mode == "hooks"
                else nullcontext()
            ):
                for block in model:
                    x = (
                        checkpoint(block, x, use_reentrant=mode == "reentrant")
                        if mode[:2] == "re"
                        else block(x)
                    )
            x.sum().backward()
            gathered = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (256, 256)]
        finally:
            gc.enable()
        assert 1 <= most[0] <= 2
        assert not any(ref() is not None for ref in storages) and gathered == []

    two.run(gc.collect)
    two.run(check)


def test_a_large_gradient_is_averaged_where_it_lies(two):
    def check():
        whole = seeded(lambda: nn.Sequential(nn.Linear(256, 8192), nn.Linear(8192, 256, bias=False)))
        split = parallelize(copy.deepcopy(whole), DP)
        for seed in range(2):
            with trace() as messages:
                backward_both(split, whole, rows(seed))
            assert_same_grads(split, whole)
        assert [event.nbytes for event in messages.events].count(whole[1].weight.nbytes) == 2

    two.run(check)


@pytest.mark.parametrize("zero", STAGES)
def test_gradients_build_up_and_are_cleared_as_usual(two, zero):
    def check():
        whole = wide()
        model = parallelize(copy.deepcopy(whole), DP, zero=zero)
        backward_both(model, whole, rows(0))
        with no_sync(model), trace() as messages:
            backward_both(model, whole, rows(1))
        assert bool(messages.events) == (zero >= 2)
        backward_both(model, whole, rows(2))
        assert_same_grads(model, whole)
        for set_to_none in False, True:
            model.zero_grad(set_to_none)
            whole.zero_grad(set_to_none)
            backward_both(model, whole, rows(3))
            assert_same_grads(model, whole)

        loss = model(own(rows())).sum()
        torch.autograd.grad(loss, list(model.parameters()))
        assert_same_grads(model, whole)

    two.run(check)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.sometimes, self.never, self.last = (nn.Linear(400, 400) for _ in range(4))
        self.frozen = nn.Linear(400, 400).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x, branch):
        x = self.frozen(self.first(x))
        return self.last(self.sometimes(x) if branch else x) * self.scale


@pytest.mark.parametrize("zero", STAGES)
def test_weights_that_some_replicas_or_none_use(two, zero):
    def check():
        whole = seeded(lambda: nn.ModuleList([Branches()]))
        model = parallelize(copy.deepcopy(whole), DP, zero=zero)
        x = rows(width=400)
        model[0](own(x), rank() == 0).square().mean().backward()
        torch.cat([whole[0](x[:2], True), whole[0](x[2:], False)]).square().mean().backward()
        assert_same_grads(model, whole)

    two.run(check)


class UsesItsLastLayerTwice(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = wide()
        self.reentrant = reentrant

    def forward(self, x):
        for _ in range(2):
            x = checkpoint(lambda x: F.linear(x, self.layers[-1][0].weight), x, use_reentrant=self.reentrant)
        return self.layers(x)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_gradient_that_grows_after_its_bucket_has_left(two, zero, reentrant):
    def check():
        whole = UsesItsLastLayerTwice(reentrant)
        model = parallelize(copy.deepcopy(whole), DP, zero=zero)
        backward_both(model, whole, rows().requires_grad_())
        assert_same_grads(model, whole)

    two.run(check)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_pass_that_failed_leaves_nothing_behind(two, zero, where):
    def check():
        def fail(*_):
            raise KeyboardInterrupt

        whole = wide()
        model = parallelize(copy.deepcopy(whole), DP, zero=zero)
        hook = (
            model[1].register_forward_hook(fail)
            if where == "forward"
            else model[1].register_full_backward_hook(fail)
        )
        with pytest.raises(KeyboardInterrupt):
            model(own(rows(1))).sum().backward()
        hook.remove()
        model.zero_grad()
        backward_both(model, whole, rows())
        assert_same_grads(model, whole)

    two.run(check)


@pytest.mark.parametrize("zero", [1, 3])
def test_a_copy_a_move_and_a_new_layer(two, zero):
    def check():
        whole = wide(2).float()
        model = parallelize(copy.deepcopy(whole), DP, zero=zero)
        model(own(rows().float())).sum().backward()
        model.zero_grad()
        for made in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
            reference = copy.deepcopy(whole).double().append(seeded(lambda: nn.Linear(256, 3)))
            made.double().append(seeded(lambda: nn.Linear(256, 3)))
            backward_both(made, reference, rows())
            assert_same_grads(made, reference)
            assert made[0][0].weight.grad.shape == (128, 256)

    two.run(check)


def test_stage_3_without_gradients_and_with_second_derivatives(two):
    def check():
        whole = wide(3)
        model = parallelize(copy.deepcopy(whole), DP, zero=3)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_close(model(rows()), whole(rows()))
                assert_close(model[1].forward(rows()), whole[1](rows()))
        for network, x in (model, own(rows())), (whole, rows()):
            x.requires_grad_()
            (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
        assert_same_grads(model, whole)

    two.run(check)


@pytest.mark.parametrize("zero", [1, 3])
def test_verify_understands_it(four, zero):
    def check():
        whole = tiny()
        model = parallelize(copy.deepcopy(whole), Mesh(dp=2, tp=2), zero=zero)
        assert verify(model, whole, token_ids(2, 5)).passed
        with torch.no_grad():
            model.model.layers[1].mlp.up_proj.weight[0, 0] += 1
        assert verify(model, whole, token_ids(2, 5)).first == "model.layers.1.mlp.up_proj.weight"

    four.run(check)


@pytest.mark.parametrize("zero", STAGES)
def test_float32_copies_keep_updates_that_16_bits_lose(two, zero, tmp_path):
    def check():
        def start(zero):
            layer = nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)
            nn.init.ones_(layer.weight)
            model = parallelize(layer, DP, zero=zero)
            return model, ShardedOptimizer(model, torch.optim.SGD, lr=2**-12)

        def train(model, optimizer, steps):
            for _ in range(steps):
                model(torch.ones(1, 4, dtype=torch.bfloat16)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            return full_state_dict(model)["weight"].unique().tolist()

        model, optimizer = start(zero)
        assert train(model, optimizer, 6) == [1]
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        save_checkpoint(tmp_path, model, optimizer)
        model, optimizer = start(3 - zero)
        load_checkpoint(tmp_path, model, optimizer)
        assert train(model, optimizer, 4) == [1 - 2**-8], "ten small steps round to one of bfloat16's"
        nn.init.constant_(model.weight, 3)
        assert train(model, optimizer, 1) == [3], "a weight that the user sets is not put back"

    two.run(check)


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_loss_scaling_with_float16_weights(two, zero):
    def check():
        layer = nn.Linear(4, 4, bias=False, dtype=torch.float16)
        nn.init.zeros_(layer.weight)
        model = parallelize(layer, DP, zero=zero)
        optimizer = ShardedOptimizer(model, torch.optim.SGD, lr=2.0**30)
        scaler = GradScaler(init_scale=2.0**20)
        for overflow in True, False:
            x = torch.ones(1, 4, dtype=torch.float16)
            upstream = torch.full((1, 4), 2.0**-30)  # too small for float16
            upstream[0, 0] = 1 if overflow and rank() == 0 else 2.0**-30
            scaler.scale((model(x).float() * upstream).sum()).backward()
            scaler.unscale_(optimizer)
            norm = clip_grad_norm_(model, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert full_state_dict(model)["weight"].unique().tolist() == [0 if overflow else -1]
        assert (norm.item(), scaler.get_scale()) == (2.0**-28, 2.0**19)

    two.run(check)


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "RMSprop", "fused"])
def test_groups_and_schedulers(two, kind):
    def check():
        options = {"lr": 0.1} | {"SGD": {"momentum": 0.9}, "fused": {"fused": True}}.get(kind, {})
        optimizer_class = getattr(torch.optim, kind, torch.optim.AdamW)
        whole = seeded(lambda: nn.Sequential(nn.Linear(256, 5), nn.Linear(5, 1)))
        model = parallelize(copy.deepcopy(whole), DP, zero=2)

        def groups(network):
            return [{"params": network[0].parameters(), "lr": 0.01}, {"params": network[1].parameters()}]

        ours = ShardedOptimizer(groups(model), optimizer_class, **options)
        optimizers = ours, optimizer_class(groups(whole), **options)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        for seed in range(3):
            backward_both(model, whole, rows(seed))
            for optimizer, scheduler in zip(optimizers, schedulers):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        assert_same_weights(model, whole, rtol=1e-7, atol=1e-9)

    two.run(check)


@pytest.mark.parametrize("zero", STAGES)
def test_a_pipeline_accumulates_a_tied_gradient(four, zero):
    def check():
        whole = tiny()
        run = Run(whole, Mesh(dp=2, pp=2), zero=zero)
        for seed in range(3):
            with no_sync(run.model) if seed == 1 else nullcontext():
                run.backward(padded_batch(seed))
            whole(**padded_batch(seed)).loss.backward()
        for name, weight in run.model.model.named_parameters():
            want = gradient_layout(weight).shard(whole.get_parameter(name).grad)
            assert_close(weight.grad, want, rtol=0, atol=2e-6)

    four.run(check)


RUNS = [
    (Mesh(dp=4), {"zero": 3}),
    (Mesh(dp=2, tp=2), {"zero": 1}),
    (Mesh(dp=2, pp=2), {"zero": 2}),
    (Mesh(tp=2, dp=2), {"zero": 3}),
    (Mesh(pp=2, dp=2), {"zero": 3, "schedule": "interleaved"}),
    (Mesh(dp=4), {}),
]


def test_a_run_resumes_on_any_mesh_and_stage(four, tmp_path):
    def check():
        whole = tiny()
        reference = OneProcess(whole)
        for step, (mesh, options) in enumerate(RUNS):
            run = Run(whole, mesh, **options)
            if not options:
                run.optimizer = torch.optim.AdamW(run.model.parameters(), **ADAM)
            if step:
                load_checkpoint(tmp_path, run.model, run.optimizer)
            run.step(padded_batch(step))
            reference.step(padded_batch(step))
            save_checkpoint(tmp_path, run.model, run.optimizer)
        assert_same_weights(run.model, reference.model)

    four.run(check)


@pytest.mark.parametrize("mesh", [Mesh(dp=2, tp=2), Mesh(dp=2, pp=2)], ids=str)
def test_load_sharded_and_export_at_stage_3(four, mesh, tmp_path):
    whole = tiny()
    whole.save_pretrained(tmp_path / "in")

    def check():
        model = load_sharded(tmp_path / "in", mesh, zero=3, dtype=torch.float64)
        assert verify(model, tiny().eval(), token_ids(2, 5)).passed
        export_pretrained(tmp_path / "out", model)
        return sum(p.numel() for p in model.parameters())

    assert max(four.run(check)) < 0.28 * whole.num_parameters()
    assert_close(type(whole).from_pretrained(tmp_path / "out").state_dict(), whole.state_dict())


def test_replicas_generate_in_step_at_stage_3_and_save_no_shares(two, tmp_path):
    def check():
        whole = tiny(use_cache=True).eval()
        model = parallelize(copy.deepcopy(whole), DP, zero=3)
        ids = token_ids(1, 3, seed=rank())
        options = {"max_new_tokens": 2 + 3 * rank(), "do_sample": False}
        assert model.generate(ids, **options).tolist() == whole.generate(ids, **options).tolist()
        with pytest.raises(RuntimeError, match="export_pretrained"):
            model.save_pretrained(tmp_path)

    two.run(check)


def with_lora():
    import peft

    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return seeded(lambda: peft.get_peft_model(tiny(), settings))


def tiny_t5():
    import transformers

    sizes = {"vocab_size": 53, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0)
    return seeded(lambda: transformers.T5ForConditionalGeneration(config))


@pytest.mark.full
@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.parametrize("habit", ["lora", "t5", "penalty", "compile"])
def test_what_else_people_train_with(four, zero, habit):
    def check():
        mesh = Mesh(dp=4) if habit in ("penalty", "compile") else Mesh(dp=2, tp=2)
        whole = {"lora": with_lora, "t5": tiny_t5}.get(habit, tiny)()
        split = parallelize(copy.deepcopy(whole), mesh, zero=zero)
        batch = padded_batch(0)
        call = torch.compile(split, backend="aot_eager") if habit == "compile" else split
        losses = [call(**shard_batch(batch, mesh)).loss, whole(**batch).loss]
        for model, loss in zip((split, whole), losses):
            if habit == "penalty":
                loss = loss + 0.1 * sum(weight.square().sum() for weight in model.parameters())
            loss.backward()
        ShardedOptimizer(split, torch.optim.AdamW, **ADAM).step()
        torch.optim.AdamW(whole.parameters(), **ADAM).step()
        assert_same_weights(split, whole)

    four.run(check)


def test_what_cannot_be_right_is_refused(two):
    def check():
        with pytest.raises(ValueError, match="zero is a stage"):
            parallelize(wide(1), DP, zero=4)
        with pytest.raises(TypeError, match="optimiser's class"):
            ShardedOptimizer(wide(1), torch.optim.SGD(wide(1).parameters()))

        model = parallelize(wide(1), DP, zero=1)
        model(rows()).sum().backward()
        with pytest.raises(ValueError, match="Write ShardedOptimizer"):
            torch.optim.AdamW(model.parameters()).step()
        with pytest.raises(ValueError, match="each matrix as a whole"):
            ShardedOptimizer(model, torch.optim.Adafactor).step()
        with pytest.warns(UserWarning, match="lablib.clip_grad_norm_"):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        with pytest.raises(ValueError, match="ZeRO has shared out"):
            nn.parallel.DistributedDataParallel(model)
        with no_sync(model):
            model(rows()).sum().backward()
        with pytest.warns(UserWarning), pytest.raises(ValueError, match="outside no_sync"):
            ShardedOptimizer(model, torch.optim.SGD).step()

        model = parallelize(wide(2), DP, zero=3)
        with pytest.raises(ValueError, match="has only shares"):
            copy.deepcopy(model[0])(rows())
        loss = model(rows()).sum()
        nn.init.zeros_(model[1][0].weight)
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()
        with pytest.raises(ValueError, match="changes a weight in place"):
            parallelize(nn.Embedding(4, 4, max_norm=0.1), DP, zero=3)(torch.arange(4))
        with pytest.raises(ValueError, match="different layers"):
            model[rank()](rows())
        comm.barrier(DP["dp"])

    two.run(check)


@pytest.mark.parametrize("seed", range(20))
def test_a_table_of_shares_has_each_rank_s_end_to_end(seed):
    draw = random.Random(seed)
    ranks = draw.randint(1, 6)
    tensors, cuts = [], []
    for _ in range(draw.randint(1, 4)):
        shape = [draw.randint(1, 3) for _ in range(draw.randint(1, 3))]
        cut = Cut(draw.randrange(len(shape)), [draw.choice([0, 2, 2, 2, 3]) for _ in range(ranks)])
        shape[cut.dim] = sum(cut.sizes)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        tensors.append(x.transpose(0, -1).contiguous().transpose(0, -1) if draw.random() < 0.3 else x)
        cuts.append(cut)
    rows = list(zip(*(x.split(cut.sizes, cut.dim) for x, cut in zip(tensors, cuts))))

    table = ShareTable(tensors, cuts)
    flat = table.pack(tensors)
    assert torch.equal(flat, torch.cat([share.flatten() for row in rows for share in row]))
    assert table.sizes == [sum(share.numel() for share in row) for row in rows]
    assert table.shapes == [[share.shape for share in row] for row in rows]
    for x, cut, stacks in zip(tensors, cuts, ShareTable(rows[0], cuts).unpack(flat), strict=True):
        assert torch.equal(join(stacks, cut.dim), x)
        assert torch.equal(join(stacks, cut.dim, out=torch.empty_like(x)), x)


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float32, 0), (torch.bfloat16, 1)])
def test_an_update_copies_a_weight_only_to_round_it(dtype, copies):
    weight = torch.nn.Parameter(torch.ones(4, 4, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    optimizer = ShardedOptimizer([weight], torch.optim.SGD, lr=0.25)
    with trace(ops=True) as t:
        optimizer.step()
    assert [getattr(op, "name", "") for op in t.ops].count("copy_") == copies
    assert (weight == 0.75).all()
