"""`trace(ops=True)`: operations, allocations and waits."""

import gc
import itertools
import json
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import tiny_neox, token_ids
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lablib
from lablib import Mesh, Pipeline, Schedule, comm, parallelize, split_stages, trace
from lablib.comm.ops import Allocation, Message, Operation, Release, Synchronize, Wait
from lablib.transport.pretend import as_rank
from lablib.transport.sites import main_frame, user_lines


@pytest.fixture(autouse=True)
def small_heap():
    """A trace looks through all of Python's objects, and earlier tests leave millions."""
    gc.freeze()
    yield
    gc.unfreeze()


def only(kind, record):
    return [op for op in record.ops if isinstance(op, kind)]


def flops(record):
    return sum(op.flops for op in only(Operation, record))


def by_kind(allocations):
    total = Counter()
    for allocation in allocations:
        total[allocation.kind] += allocation.nbytes
    return total


def growth(record):
    """The most bytes that the trace added to what was held, and what it had added at its end."""
    sizes = {held.storage: held.nbytes for held in record.held}
    now = peak = 0
    for op in record.ops:
        if isinstance(op, Allocation):
            assert op.storage not in sizes
            sizes[op.storage] = op.nbytes
            now += op.nbytes
        elif isinstance(op, Release):
            now -= sizes.pop(op.storage)
        peak = max(peak, now)
    return peak, now


def calls(record):
    steps = only(Message | Wait, record)
    return [(type(step).__name__, record.events[step.event].op) for step in steps]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_of_net = nn.Linear(8, 32)
        self.last_of_net = nn.Sequential(nn.Tanh(), nn.Linear(32, 4, bias=False))

    def forward(self, x):
        hidden = self.first_of_net(x)
        return self.last_of_net(hidden)


def train_net(**options):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), **options)
    x = torch.ones(16, 8)
    with trace(ops=True) as record:
        net(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return record


NET_BYTES = 4 * (8 * 32 + 32 + 32 * 4)


def test_a_step_has_modules_lines_phases_and_kinds():
    record = train_net()
    products = [op for op in only(Operation, record) if op.flops]
    assert [(op.name, op.flops, op.module, op.phase) for op in products] == [
        ("addmm", 2 * 16 * 8 * 32, "first_of_net", "forward"),
        ("mm", 2 * 16 * 32 * 4, "last_of_net.1", "forward"),
        ("mm", 2 * 16 * 32 * 4, "last_of_net.1", "backward"),
        ("mm", 2 * 16 * 32 * 4, "last_of_net.1", "backward"),
        ("mm", 2 * 16 * 8 * 32, "first_of_net", "backward"),
    ]
    assert products[0].site == products[-1].site
    assert products[0].site.endswith(": hidden = self.first_of_net(x)")
    updates = [op for op in only(Operation, record) if op.phase == "update"]
    assert updates and all(op.site.endswith("optimizer.step()") for op in updates)
    assert only(Synchronize, record) == []  # Adam's count of steps is the host's on a GPU too
    made = by_kind(only(Allocation, record))
    assert made["gradients"] == NET_BYTES
    assert made["optimizer"] == 2 * NET_BYTES + 3 * 4
    assert made["activations"] == pytest.approx(4 * 16 * 32, abs=4)  # tanh's result, and the loss's gradient
    assert growth(record)[1] == made["optimizer"]
    ours = [held for held in record.held if "of_net" in held.module]
    assert by_kind(ours)["weights"] >= NET_BYTES


def test_fake_tensors_give_the_same_record_and_real_ones_are_not_theirs():
    bystander = torch.ones(100_003)
    real = train_net()
    with FakeTensorMode():
        fake = train_net()
    assert only(Operation, fake) == only(Operation, real)
    assert growth(fake)[0] == pytest.approx(growth(real)[0], rel=0.01)
    assert by_kind(fake.held) == {"weights": NET_BYTES, "activations": 4 * 16 * 8}
    assert bystander.nbytes in [held.nbytes for held in real.held]


def traffic_cases():
    table = torch.ones(1000, 8)
    ids = torch.tensor([1, 2, 3])
    rows = torch.ones(3, 8)
    return {
        "embedding": (lambda: F.embedding(ids, table), 96 + 24, 96),
        "index": (lambda: table[ids], 96 + 24, 96),
        "index_add_": (lambda: table.index_add_(0, ids, rows), 96 + 24 + 96, 96),
        "index_put_": (lambda: table.index_put_((ids,), rows), 96 + 24, 96),
        "add": (lambda: table[:1].expand(50, 8) + 1, 32, 1600),
        "mul": (lambda: rows * rows, 96, 96),
        "neg": (lambda: torch.neg(rows, out=table[:3]), 96, 96),
        "copy_": (lambda: torch.empty(3, 8).copy_(rows.T.T), 96, 96),
        "zeros_like": (lambda: torch.zeros_like(table), 0, 32000),
        "_foreach_add_": (lambda: torch._foreach_add_([table, rows], 1), 32096, 32096),
    }


def test_an_operation_counts_only_the_bytes_that_it_touches():
    cases = traffic_cases()
    with trace(ops=True) as record:
        for call, _, _ in cases.values():
            call()
    found = [(op.name, op.read, op.written) for op in only(Operation, record)]
    assert found == [(name, read, written) for name, (_, read, written) in cases.items()]


def test_a_copy_onto_itself_launches_nothing():
    rows = torch.ones(2, 8)
    with trace(ops=True) as record:
        rows.copy_(rows.detach())
        rows[1].copy_(rows[1])
        rows[1].copy_(rows[0])
    assert [(op.name, op.read, op.written) for op in only(Operation, record)] == [("copy_", 32, 32)]


def test_a_fused_optimizer_is_one_operation():
    (update,) = [op for op in only(Operation, train_net(fused=True)) if op.name == "_fused_adamw_"]
    assert (update.read, update.written) == (4 * NET_BYTES + 3 * 4, 3 * NET_BYTES)


def test_arithmetic_is_what_torch_counts_in_any_mode():
    model = tiny_neox()
    ids = token_ids(2, 9)
    with sdpa_kernel(SDPBackend.MATH):
        with FlopCounterMode(display=False) as counter:
            model(ids, labels=ids).loss.backward()
        with FlopCounterMode(display=False) as forward_counter:
            model(ids)
        with trace(ops=True) as record:
            model(ids, labels=ids).loss.backward()
        with trace(ops=True) as forward, torch.inference_mode():
            model(ids)
    assert flops(record) == counter.get_total_flops()
    assert flops(forward) == forward_counter.get_total_flops()
    assert "activations" not in by_kind(only(Allocation, forward))


def test_fused_attention_and_grouped_products_have_their_arithmetic():
    query = torch.ones(2, 4, 10, 8, requires_grad=True)
    key = torch.ones(2, 2, 10, 8)
    with trace(ops=True) as record:
        for causal in False, True:
            F.scaled_dot_product_attention(
                query, key, key, is_causal=causal, enable_gqa=True
            ).sum().backward()
        F.grouped_mm(torch.ones(16, 8), torch.ones(2, 8, 32), offs=torch.tensor([4, 16], dtype=torch.int32))
    per_pair = 2 * (2 * 4) * 8  # in one product
    attention = [products * per_pair * pairs for pairs in (100, 55) for products in (2, 5)]
    assert [op.flops for op in only(Operation, record) if op.flops] == [*attention, 2 * 16 * 8 * 32]


def test_activations_are_what_autograd_saves():
    model = tiny_neox()
    ids = token_ids(4, 32)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(ids, labels=ids, use_cache=False)
    expected = sum(nbytes for address, nbytes in saved.items() if address not in weights)
    with trace(ops=True) as whole_step:
        model(ids, labels=ids, use_cache=False).loss.backward()
    with trace(ops=True) as forward_only:
        loss = model(ids, labels=ids, use_cache=False).loss
    with trace(ops=True) as backward_only:
        loss.backward()
    for record in whole_step, forward_only:
        assert by_kind(only(Allocation, record))["activations"] == pytest.approx(expected, rel=0.01)
    assert growth(backward_only)[1] == pytest.approx(-expected, rel=0.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_in_the_backward_phase_of_its_module(reentrant):
    net = Net()
    with trace(ops=True) as record:
        checkpoint(net, torch.ones(16, 8, requires_grad=True), use_reentrant=reentrant).sum().backward()
    products = Counter((op.phase, op.name) for op in only(Operation, record) if op.module == "first_of_net")
    assert (products["forward", "addmm"], products["backward", "addmm"], products["backward", "mm"]) == (
        1,
        1,
        2,
    )


def test_a_backward_pass_on_another_thread_has_its_modules_and_lines():
    from concurrent.futures import ThreadPoolExecutor

    from lablib.transport.torch_internals import dispatch_modes

    def as_autograds_thread(loss, mode):
        with mode:
            loss.backward(torch.ones(()))

    def products(backward):
        net = Net()
        with trace(ops=True) as record:
            x = net(torch.ones(16, 8)).repeat(1, 2)
            backward(checkpoint(net, x, use_reentrant=True).sum())
        return [op for op in only(Operation, record) if op.flops]

    with ThreadPoolExecutor(1) as pool:
        there = products(lambda loss: pool.submit(as_autograds_thread, loss, *dispatch_modes()).result())
    assert there == products(torch.Tensor.backward)


def test_reading_a_value_waits_for_the_device():
    x = torch.arange(4)
    with trace(ops=True) as record:
        x[0].item()
        x.tolist()
        x.numpy()
        x[x > 1]
        x[x]
    lines = [wait.site.partition(": ")[2] for wait in only(Synchronize, record)]
    assert lines == ["x[0].item()", "x.tolist()", "x.numpy()", "x[x > 1]"]
    assert "tolist" not in vars(torch.Tensor)


def test_a_resized_storage_is_released_and_allocated():
    weight = nn.Parameter(torch.ones(1000))
    with trace(ops=True) as record:
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(4000)
        out = torch.empty(0)
        torch.ones(10, out=out)
    assert [type(op) for op in record.ops[:2]] == [Release, Allocation]
    assert [(op.nbytes, op.kind) for op in only(Allocation, record)] == [(4000, "weights"), (40, "temporary")]


def test_an_error_leaves_the_record_so_far_and_no_hook():
    net = Net()
    with pytest.raises(RuntimeError, match="shapes"), trace(ops=True) as record:
        net(torch.ones(3, 3))
    with trace() as plain:
        net(torch.ones(3, 8))
    assert [op.name for op in only(Operation, record)] == ["ones"]
    assert (plain.ops, plain.held) == ([], [])
    assert not nn.modules.module._global_forward_pre_hooks
    with pytest.raises(ValueError, match="True or False"), trace(ops="yes"):
        pass


def test_ops_are_saved_and_loaded_and_damage_is_refused(two, tmp_path):
    def run():
        record = collectives()
        comm.save_trace(tmp_path / "ranks.json", record)
        return record

    traces = two.run(run)
    alone = train_net()
    alone.stands_for = (1, 2)
    comm.save_trace(tmp_path / "list.json", [alone])
    loaded = comm.load_trace(tmp_path / "ranks.json") + comm.load_trace(tmp_path / "list.json")
    for before, after in zip([*traces, alone], loaded, strict=True):
        assert (repr(after.ops), after.held, after.stands_for) == (
            repr(before.ops),
            before.held,
            before.stands_for,
        )
    with pytest.raises(ValueError, match="two of one rank"):
        comm.save_trace(tmp_path / "list.json", [alone, alone])

    contents = json.loads((tmp_path / "ranks.json").read_text())
    good = contents["otherData"]["ops"][0]
    message, wait = good["texts"].index("Message"), good["texts"].index("Wait")
    rows = [
        [message],
        [message, 0, 0],
        [message, 99],
        [message, -1],
        [message, "0"],
        [wait, 0],
        [999, 0],
        None,
        [],
    ]
    damage = [{"ops": [row]} for row in rows] + [{"held": good["held"] * 2}, {"held": [[message, 0]]}]
    for change in [*damage, {"texts": [0]}, {"rank": 7}, {"stands_for": "12"}, {"ops": 3}]:
        contents["otherData"]["ops"][0] = good | change
        (tmp_path / "bad.json").write_text(json.dumps(contents))
        with pytest.raises(ValueError, match="damaged"):
            comm.load_trace(tmp_path / "bad.json")


def collectives():
    axis = Mesh(2)[0]
    x = torch.ones(4, 100)
    with trace(ops=True) as record:
        results = [comm.all_reduce(x, axis, op="mean"), comm.all_gather(x, axis, dim=1)]
        pending = comm.reduce_scatter(x, axis, async_op=True)
        results.append(comm.send_recv(x, axis, dst=1 - axis.index, src=1 - axis.index))
        comm.barrier(axis)
        results.append(pending.wait())
        pending.wait()
    return record


def collectives_through_gloo():
    with comm.shared_memory(False):
        return collectives()


def test_a_call_is_one_message_and_its_result_on_every_route(two):
    with as_rank(0, 2):
        pretended = collectives()
    for record in two.run(collectives)[0], two.run(collectives_through_gloo)[0], pretended:
        assert only(Operation, record) == []
        assert [op.nbytes for op in only(Allocation, record)] == [1600, 3200, 800, 1600]
        assert only(Release, record) == []
        started = ["all_reduce", "all_gather", "reduce_scatter", "send", "recv", "barrier"]
        assert calls(record) == [("Message", op) for op in started] + [("Wait", "reduce_scatter")]


def torchs_calls():
    x = torch.ones(4, 100)
    peer = 1 - lablib.rank()
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(100, 3))
    with trace(ops=True) as record:
        dist.all_reduce(x.T)
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        if peer:
            dist.send(x, peer)
            dist.irecv(x, peer).wait()
        else:
            dist.recv(x, peer)
            dist.isend(x, peer).wait()
        assert not any(isinstance(op, Operation) for op in record.ops)
        ddp(x).sum().backward()
    return record


def test_torchs_own_calls_are_messages_and_waits(two):
    record = two.run(torchs_calls)[0]
    assert calls(record) == [
        ("Message", "all_reduce"),
        *[("Message", "all_reduce"), ("Wait", "all_reduce")],
        *[("Message", "send"), ("Message", "recv"), ("Wait", "recv")],
        *[("Message", "all_reduce"), ("Wait", "all_reduce")],
    ]
    before_ddp = record.ops[: record.ops.index(Wait(3))]
    assert not [op for op in before_ddp if isinstance(op, Operation | Allocation)]


def fsdp_step():
    from torch.distributed.fsdp import fully_shard

    model = nn.Sequential(*[nn.Linear(100, 100, bias=False) for _ in range(6)])
    for module in *model, model:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        with trace(ops=True) as record:
            model(torch.ones(2, 100)).sum().backward()
            optimizer.step()
    return record


def test_fsdp_holds_shares_and_gathers_a_few_layers_at_a_time(two):
    record = two.run(fsdp_step)[0]
    layer = 4 * 100 * 100
    assert flops(record) == (3 * 6 - 1) * 2 * 2 * 100 * 100
    assert by_kind(record.held)["optimizer"] >= 6 * layer
    peak, left = growth(record)
    assert left == pytest.approx(6 * layer / 2, abs=layer / 2) and 2 * layer < peak < 9 * layer
    assert by_kind(only(Allocation, record))["gradients"] >= 6 * layer / 2
    assert calls(record).count(("Message", "all_gather")) == 12


def pipeline_step():
    stages = split_stages(tiny_neox(), Mesh(pp=2))
    pipeline = Pipeline(stages, Schedule.one_f_one_b(2, 2), lambda logits, _: logits.square().mean())
    ids = token_ids(4, 6)
    with trace(ops=True) as record:
        pipeline.step(ids, target=ids)
    return record


def test_a_pipelines_sends_are_waited_for_later(two):
    for record in two.run(pipeline_step):
        seen = Counter(calls(record))
        assert seen["Message", "send"] == seen["Wait", "send"] == seen["Message", "recv"] == 2
        assert not [op for op in only(Operation, record) if op.dtype == "uint8"]  # the packets
        waited = {wait.event for wait in only(Wait, record)}
        assert waited == {i for i, event in enumerate(record.events) if event.asynchronous}


def test_a_pipelines_host_waits_for_each_message_that_arrives(two):
    for record in *two.run(pipeline_step), *lablib.dry_run(pipeline_step, Mesh(pp=2)):
        steps = [op for op in record.ops if type(op) not in (Allocation, Release)]
        after_receiving = [
            type(following)
            for op, following in itertools.pairwise(steps)
            if type(op) is Message and record.events[op.event].op == "recv"
        ]
        assert after_receiving == [Synchronize] * 2


def sharded_step(mesh, zero):
    model = parallelize(tiny_neox(vocab_size=54), mesh, zero=zero)
    optimizer = lablib.ShardedOptimizer(model, torch.optim.AdamW)
    ids = token_ids(4, 16)
    with trace(ops=True) as record:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    weights = sum(weight.nbytes for weight in model.parameters())
    return record, weights


@pytest.mark.parametrize("axis, zero", [("tp", 0), ("dp", 0), ("dp", 2)])
def test_live_and_pretend_ranks_agree(two, axis, zero):
    mesh = Mesh(**{axis: 2})
    live, weights = two.run(sharded_step, mesh, zero)[0]
    with as_rank(0, 2):
        pretended, _ = sharded_step(mesh, zero)
    assert only(Operation, live) == only(Operation, pretended)
    assert calls(live) == calls(pretended)
    assert growth(live)[0] == pytest.approx(growth(pretended)[0], rel=0.01)
    assert by_kind(live.held)["weights"] >= weights


def test_what_zero_3_gathers_counts_as_weights(two):
    record, shares = two.run(sharded_step, Mesh(dp=2), 3)[0]
    assert by_kind(only(Allocation, record))["weights"] > 2 * shares
    assert not [op for op in only(Operation, record) if op.site.startswith("gathering.py")]


def test_looking_for_the_users_line_keeps_no_tensor_alive():
    """A widget's callback has none on its stack, so each call in a backward pass asks for the main thread's."""

    def look():
        x = torch.ones(1)
        user_lines(main_frame())
        return weakref.ref(x)

    gc.disable()
    try:
        assert look()() is None
    finally:
        gc.enable()
