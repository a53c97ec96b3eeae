"""`replay` on traces that are small enough to time by hand, and on those of live ranks."""

import dataclasses
import random

import pytest
import torch
from torch import nn

import lablib
from lablib import HARDWARE, Hardware, Mesh, Schedule, collective_time, comm, measure_hardware, replay
from lablib.comm import Event, Trace
from lablib.comm.ops import Allocation, Message, Operation, Release, Synchronize, Wait
from lablib.planner.levels import seconds_by_level

# A flop takes a second, and so does a byte, in memory or on a link inside a server.
UNIT = Hardware(memory=100, flops=1, bandwidth=1, efficiency=1, inside=(0, 1), between=(0, 10))


def unit(**changes):
    return dataclasses.replace(UNIT, **changes)


def work(flops, nbytes=0, dtype="bfloat16", phase="forward"):
    return Operation("mm", flops, nbytes, 0, dtype, "layer", "step.py:1", phase)


def call(op, nbytes, group, peer=None, later=False, site="step.py:2"):
    return Event(op, nbytes, tuple(group), peer, "", site, 0, 0, asynchronous=later)


def send(rank, peer, nbytes=0, later=False):
    return call("send", nbytes, sorted([rank, peer]), peer, later)


def recv(rank, peer, nbytes=0, later=False, site="step.py:3"):
    return call("recv", nbytes, sorted([rank, peer]), peer, later, site)


def traced(rank, *steps, **more):
    trace = Trace(rank, 0, 0, **more)
    for step in steps:
        if isinstance(step, Event):
            trace.ops.append(Message(len(trace.events)))
            trace.events.append(step)
        else:
            trace.ops.append(step)
    return trace


def spent(run):
    assert sum(run.times.values()) == pytest.approx(run.seconds)
    return {cause: seconds for cause, seconds in run.times.items() if seconds}


def test_a_kernel_takes_the_longer_of_its_arithmetic_and_its_bytes():
    run = replay(traced(0, work(5, 2), work(1, 3)), UNIT)
    assert spent(run) == {"arithmetic": 5, "memory": 3}
    assert (run.seconds, run.flops, run.mfu) == (8, 6, 0.75)


@pytest.mark.parametrize(
    "changes, seconds",
    [
        ({}, 8 + 4 + 2),
        ({"efficiency": 0.5}, 16 + 8 + 4),
        ({"efficiency": 0.5, "bandwidth_efficiency": 1}, 16 + 4 + 4),
        ({"float32_flops": 0.1}, 8 + 4 + 20),
        ({"kernel_overhead": 1}, 9 + 5 + 3),
        ({"fusion": 0.75}, 8 + 1 + 2),
    ],
)
def test_each_constant_of_a_device(changes, seconds):
    assert replay(traced(0, work(8), work(0, 4), work(2, 0, "float32")), unit(**changes)).seconds == seconds


def test_the_host_runs_ahead_of_long_kernels_and_holds_up_short_ones():
    assert spent(replay(traced(0, *[work(5)] * 10), unit(launch=2))) == {"arithmetic": 50, "launches": 2}
    assert spent(replay(traced(0, *[work(1)] * 10), unit(launch=2))) == {"arithmetic": 10, "launches": 11}


def test_reading_a_value_loses_the_hosts_lead_and_a_cpu_never_has_one():
    assert replay(traced(0, work(5), Synchronize(""), work(5)), unit(launch=2)).seconds == 14
    assert replay(traced(0, *[work(5)] * 10), unit(launch=2, synchronous=True)).seconds == 70


def test_a_straggler_holds_up_its_group():
    traces = [
        traced(rank, work(flops), call("all_reduce", 4, [0, 1]), work(1)) for rank, flops in [(0, 2), (1, 8)]
    ]
    run = replay(traces, UNIT)
    assert spent(run) == {"arithmetic": 6, "waiting": 3, "messages": 4}
    assert (run.flops, run.mfu) == (9, 6 / 13)


@pytest.mark.parametrize("flops, seconds", [(3, 4), (9, 9)])
def test_an_asynchronous_call_hides_behind_arithmetic(flops, seconds):
    steps = call("all_reduce", 4, [0, 1], later=True), work(flops), Wait(0)
    assert replay([traced(0, *steps), traced(1, *steps)], UNIT).seconds == seconds


def test_a_link_carries_one_call_at_a_time_and_each_level_has_its_own():
    def two_calls(second):
        steps = call("all_reduce", 30, [0, 1], later=True), call("all_reduce", 2, second, later=True)
        return replay(traced(0, *steps, Wait(0), Wait(1), stands_for=tuple(range(1, 16))), UNIT).seconds

    assert two_calls([0, 2]) == 32
    assert two_calls([0, 8]) == 30


def test_a_call_that_nobody_waits_for_still_ends_the_step():
    run = replay(traced(0, call("all_reduce", 4, [0, 1], later=True), stands_for=(1,)), UNIT)
    assert spent(run) == {"waiting": 4}


@pytest.mark.parametrize("later, seconds", [(False, 5 + 2 + 5), (True, 5)])
def test_only_a_plain_send_waits_for_its_receiver(later, seconds):
    traces = [traced(0, send(0, 1, 2, later), work(5)), traced(1, work(5), recv(1, 0, 2))]
    assert replay(traces, UNIT).seconds == seconds


def test_a_send_recv_goes_round_a_ring():
    ring = [traced(r, send(r, (r + 1) % 3, 4), recv(r, (r - 1) % 3, 4, site="step.py:2")) for r in range(3)]
    assert spent(replay(ring, UNIT)) == {"messages": 4}


def test_a_cpu_hides_no_message_and_pays_for_the_pages_of_large_tensors():
    steps = call("all_reduce", 4, [0, 1], later=True), work(9), Wait(0)
    cpu = unit(synchronous=True, paging=1)
    assert spent(replay(traced(0, *steps, stands_for=(1,)), cpu)) == {"arithmetic": 9, "messages": 4}
    tensors = Allocation(0, 1 << 20, "temporary", ""), Allocation(1, 1 << 26, "temporary", "")
    assert spent(replay(traced(0, *tensors), cpu)) == {"memory": 1 << 26}


@pytest.mark.parametrize(
    ("name", "read", "on_a_cpu"), [("add", 8, 12), ("add_", 8, 8), ("fill_", 0, 4), ("copy_", 4, 8)]
)
def test_a_cpu_writes_in_place_what_it_has_fetched_at_no_cost(name, read, on_a_cpu):
    recorded = traced(0, work(0)._replace(name=name, read=read, written=4))
    assert spent(replay(recorded, unit(synchronous=True))) == {"memory": on_a_cpu}
    assert spent(replay(recorded, unit())) == {"memory": read + 4}


def test_a_cpu_copies_a_product_s_operands_and_has_a_link_of_its_own_for_shared_memory():
    cpu = unit(synchronous=True, inside=(100, 1), shared_memory=(3, 2))
    assert spent(replay(traced(0, work(5, 2), work(1, 3)), cpu)) == {"arithmetic": 5 + 2, "memory": 3}
    small = dataclasses.replace(call("all_reduce", 4, [0, 1]), shared_memory=True)
    assert spent(replay(traced(0, small, stands_for=(1,)), cpu)) == {"messages": 2 * 3 + 4 * 2}
    assert spent(replay(traced(0, small, stands_for=(1,)), unit(inside=(100, 1)))) == {
        "messages": 2 * 100 + 4
    }


@pytest.mark.parametrize("op, group, peer", [("broadcast", [0, 1, 2], 0), ("send", [0, 3], 3)])
def test_a_stand_in_pays_for_the_group_that_is_worst_placed(op, group, peer):
    def seconds(replicas):
        firsts = [6 * replica + column for replica in range(replicas) for column in range(3)]
        traces = [traced(0, call(op, 1, group, peer), stands_for=tuple(firsts[1:]))]
        other = recv(3, 0, 1) if op == "send" else call(op, 1, [3, 4, 5], 3)
        traces.append(traced(3, other, stands_for=tuple(first + 3 for first in firsts[1:])))
        return replay(traces, UNIT).seconds

    assert seconds(1) == 1
    assert seconds(2) >= 10  # ranks 6 to 11 straddle two servers


def pipeline(schedule, rank_of=lambda stage: stage, extra=lambda rank: (), nbytes=0):
    last = len(schedule.placement) - 1
    for place, row in enumerate(schedule.rows):
        rank, steps = rank_of(place), []
        for action in row:
            way = 1 if action.kind == "F" else -1
            if 0 <= action.stage - way <= last:
                steps.append(recv(rank, rank_of(schedule.placement[action.stage - way]), nbytes))
            steps += [work(1) if way == 1 else work(2, phase="backward"), *extra(rank)]
            if 0 <= action.stage + way <= last:
                steps.append(send(rank, rank_of(schedule.placement[action.stage + way]), nbytes, later=True))
        yield traced(rank, *steps)


@pytest.mark.parametrize(
    "schedule", [Schedule.gpipe(4, 6), Schedule.one_f_one_b(5, 8), Schedule.interleaved(4, 8, chunks=2)]
)
def test_a_pipeline_has_the_bubble_of_its_schedule(schedule):
    run, expected = replay(list(pipeline(schedule)), UNIT), schedule.simulate(forward=1, backward=2)
    assert run.seconds == expected.duration
    assert run.times["waiting"] / run.seconds == pytest.approx(expected.bubble)


@pytest.mark.parametrize("dp, pp, tp", [(2, 2, 2), (2, 4, 4), (3, 3, 8)])
def test_stand_ins_give_what_all_ranks_would(dp, pp, tp):
    def extra(rank):
        first = rank - rank % tp
        replicas = range(rank % (pp * tp), dp * pp * tp, pp * tp)
        return call("all_reduce", 3, range(first, first + tp)), call("all_gather", 1, replicas, later=True)

    schedule, everyone = Schedule.one_f_one_b(pp, 5), []
    firsts = [replica * pp * tp + column for replica in range(dp) for column in range(tp)]
    for first in firsts:
        everyone += pipeline(schedule, lambda stage, first=first: first + stage * tp, extra, nbytes=1)
    few = [
        dataclasses.replace(trace, stands_for=tuple(trace.rank + first for first in firsts[1:]))
        for trace in everyone[:pp]
    ]
    random.Random(0).shuffle(everyone)
    whole, short = replay(everyone, unit(launch=0.25)), replay(few, unit(launch=0.25))
    assert (short.devices, short.seconds, short.mfu) == pytest.approx(
        (whole.devices, whole.seconds, whole.mfu)
    )
    assert short.times == pytest.approx(whole.times)


@pytest.mark.parametrize("size, seconds", [(8, 3), (16, 30)])
def test_one_rank_stands_for_a_ring(size, seconds):
    trace = traced(0, send(0, 1, 3), recv(0, size - 1, 3), stands_for=tuple(range(1, size)))
    assert replay(trace, UNIT).seconds == seconds


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_on_one_level_a_collective_costs_what_the_rings_formulas_say(op):
    plain = dataclasses.replace(HARDWARE["H100"], link_efficiency=1, trees=False)
    for group, level, link in (range(4), "inside", "nvlink"), (range(0, 32, 8), "between", "infiniband"):
        expected = collective_time(op, 1e6, Mesh(4, links=link)[0])
        assert seconds_by_level(op, 1e6, group, plain) == {level: pytest.approx(expected)}


@pytest.mark.parametrize(("op", "hops"), [("all_reduce", 6), ("all_gather", 3), ("reduce_scatter", 3)])
def test_a_tree_sends_a_rings_bytes_in_fewer_hops(op, hops):
    ring, tree = (
        dataclasses.replace(HARDWARE["H100"], trees=trees, inside=(0, 1)) for trees in (False, True)
    )
    assert seconds_by_level(op, 8, range(8), tree) == seconds_by_level(op, 8, range(8), ring)
    assert seconds_by_level(op, 8, range(8), dataclasses.replace(tree, inside=(1, 0))) == {"inside": hops}


@pytest.mark.parametrize("step", [1, 2, 3, 8, 12, 64])
def test_a_long_group_is_priced_as_if_it_were_listed(step):
    for size in 33, 64, 100:
        group = range(0, size * step, step)
        listed = seconds_by_level("all_reduce", 1e6, list(group), HARDWARE["H100"])
        assert seconds_by_level("all_reduce", 1e6, group, HARDWARE["H100"]) == listed


@pytest.mark.parametrize(
    "op, inside, between",
    [("all_reduce", 56, 4), ("reduce_scatter", 28, 2), ("all_gather", 448, 32), ("all_to_all", 14, 16)],
)
def test_a_collective_across_two_servers_sends_little_between_them(op, inside, between):
    assert seconds_by_level(op, 32, range(16), UNIT) == {"inside": inside, "between": 10 * between}
    assert seconds_by_level(op, 32, range(16), unit(link_efficiency=0.5))["inside"] == 2 * inside


def test_memory_over_time_and_at_its_peak():
    weights = [Allocation(0, 40, "weights", "a")]
    steps = [Allocation(1, 30, "activations", "a"), work(2), Allocation(2, 50, "temporary", "b"), work(3)]
    steps += [Release(2), Release(1), Allocation(3, 40, "gradients", "a"), work(1)]
    run = replay([traced(0, work(1), held=weights), traced(1, *steps, held=weights)], UNIT)
    assert (run.peak, run.fits, run.fullest.trace.rank) == (120, False, 1)
    assert run.fullest.memory == [40, 70, 120, 70, 40, 80]
    assert run.fullest.memory_times == [0, 0, 2, 5, 5, 5]
    assert list(run.held().items()) == [("temporary", 50), ("weights", 40), ("activations", 30)]
    assert run.held("module") == {"a": 70, "b": 50}
    assert replay(traced(0, *steps, held=weights), unit(memory=120)).fits
    assert repr(run).startswith("Modelled on 2 × your device")
    assert "120 B  on rank 1; does not fit in 100 B" in repr(run)


SUM = call("all_reduce", 4, [0, 1])


@pytest.mark.parametrize(
    "traces, words",
    [
        ([], "a Trace or a list"),
        ([None, None], "have each rank return"),
        (Trace(0, 0, 0), r"trace\(ops=True\)"),
        ([traced(0, SUM), Trace(1, 0, 0, [SUM])], "rank 1 has no operations"),
        (traced(0, SUM), "no trace of rank 1"),
        ([traced(0, work(1), stands_for=(1,)), traced(1, work(1))], "rank 1 has more than one"),
        (traced(0, Wait(0)), "did not start"),
        ([traced(0, SUM, SUM), traced(1, SUM)], "no call of rank 1 matches"),
        ([traced(0, SUM), traced(1, call("barrier", 0, [0, 1]))], "where rank 1 calls barrier"),
        ([traced(0, send(0, 1)), traced(1, work(1))], "send.* to rank 1 at step.py:2, and no call"),
        ([traced(0, call("recv", 0, [0, 1])), traced(1, send(1, 0))], "give it a source"),
        ([traced(0, send(0, 1), recv(0, 1)), traced(1, send(1, 0), recv(1, 0))], "rank 1 waits in send"),
        (
            [traced(0, recv(0, 1), send(0, 1)), traced(1, recv(1, 0), send(1, 0))],
            "deadlock: rank 0 waits in recv.* from rank 1 .*; rank 1 waits in recv",
        ),
    ],
)
def test_traces_that_cannot_be_replayed_are_refused(traces, words):
    with pytest.raises(ValueError, match=words):
        replay(traces, UNIT)


@pytest.mark.parametrize(
    "changes",
    [
        {"launch": -1},
        {"kernel_overhead": float("nan")},
        {"fusion": 2},
        {"float32_flops": 0},
        {"flops": "many"},
    ],
)
def test_impossible_hardware_is_refused(changes):
    with pytest.raises(ValueError, match=f"{next(iter(changes))} is a"):
        unit(**changes)


def test_live_ranks_replay_with_their_pipelines_rings_and_sums(clusters):
    def step():
        mesh = Mesh(dp=2, pp=2)
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2))).to(lablib.device())
        pipeline = lablib.Pipeline(lablib.split_stages(model, mesh), Schedule.one_f_one_b(2, 4), nn.MSELoss())
        x = torch.ones(32, 64, device=lablib.device())
        with lablib.trace(ops=True) as recorded:
            pipeline.step(x, target=x)
            comm.send_recv(x, Mesh(4)[0], dst=(lablib.rank() + 1) % 4, src=(lablib.rank() - 1) % 4)
        return recorded

    traces = clusters(4).run(step)
    product = 2 * 8 * 64 * 64  # of a microbatch. The first stage has two, and the last three
    run = replay(traces, Hardware(memory=1e9, flops=product, bandwidth=1e30, efficiency=1))
    assert run.flops == 4 * 3 * product
    assert run.seconds == pytest.approx(1 + 4 * 3 + 1, rel=1e-3)
    assert run.held()["weights"] >= 64 * 64 * 4
    with pytest.raises(ValueError, match="no trace of rank 3"):
        replay(traces[:3])


@pytest.mark.full
def test_a_machine_is_measured_alone_and_with_its_links(clusters):
    state = torch.get_rng_state()
    with torch.no_grad():
        alone = measure_hardware()
    pair = measure_hardware(clusters(2))
    assert torch.equal(state, torch.get_rng_state())
    assert (alone.per_server, alone.inside, pair.per_server) == (1, "nvlink", 2)
    assert 1e-13 < pair.inside[1] < 1e-6 and alone.shared_memory is None
    for machine in alone, pair:
        assert machine.synchronous == (lablib.device().type == "cpu")
        assert 1e8 < machine.float32_flops < 1e16 and 1e7 < machine.bandwidth < 1e14
        assert 1e-7 < machine.launch < 1e-2 and machine.memory > 1e8
    with pytest.raises(ValueError, match="takes a Cluster"):
        measure_hardware(2)


@pytest.mark.full
def test_a_measured_slow_link_slows_the_small_calls_of_a_replay_too():
    def small_call():
        with lablib.trace(ops=True) as t:
            comm.all_reduce(torch.ones(4, device=lablib.device()), Mesh(2)[0])
        return t

    alpha = 5e-3
    with lablib.Cluster(2, device="cpu", quiet=True, link=(alpha, 0)) as cluster:
        run = replay(cluster.run(small_call), measure_hardware(cluster))
    assert run.times["messages"] > alpha  # of its two hops
