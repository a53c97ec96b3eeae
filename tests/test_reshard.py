import itertools
import math

import checks
import pytest
import torch
from helpers import randn, with_meta_default
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import colossalai_conversions
from test_layout import layouts

from lablib import CommPattern, CommSpec, Layout, Mesh, ReshardPlan, ShardingSpec, get_comm_cost, plan_reshard
from lablib.sharding.spec import all_specs
from lablib.sharding.steps import why_not


@pytest.mark.parametrize(("shape", "size"), [((2, 2), (5, 7)), ((2, 3), (7, 4))])
def test_every_pair_of_specs_gives_the_right_values_gradients_and_bytes(clusters, shape, size):
    specs = all_specs(2, 2)
    assert len(specs) == 18
    pairs = [(Layout(Mesh(shape), a, size), b) for a, b in itertools.product(specs, specs)]
    clusters(math.prod(shape)).run(checks.reshards, pairs)


def test_three_axes_odd_blocks_and_fused_parts(four):
    mesh, grid = Mesh((2, 1, 2)), Mesh((2, 2))
    pairs = [(Layout(mesh, "S20RS1", (3, 4, 5)), "RS012R"), (Layout(mesh, "+P012", ()), "+P2")]
    for odd in {"sizes": {0: (0, 5, 1, 3)}}, {"parts": {0: (5, 2, 2)}}:
        pairs += [
            (Layout(grid, "S01R", (9, 5), **odd), spec) for spec in ("S01R", "S0R", "RS01", "RR+P01", "S1S0")
        ]
    four.run(with_meta_default, checks.reshards, pairs)


@pytest.mark.parametrize("size", [1, 3])
def test_each_pattern_and_its_backward_partner(clusters, size):
    clusters(size).run(with_meta_default, checks.patterns)


def every_step(mesh, ndim):
    groups = [axes for n in range(1, mesh.ndim + 1) for axes in itertools.permutations(range(mesh.ndim), n)]
    for pattern, axes, a, b in itertools.product(CommPattern, groups, *[[None, *range(ndim)]] * 2):
        if pattern.backward not in ("all_reduce", "reduce_scatter"):  # these change what a gradient means
            try:
                yield CommSpec(pattern, axes, gather_dim=a, shard_dim=b)
            except ValueError:
                continue


@settings(max_examples=25)
@given(st.data())
def test_no_sequence_of_steps_is_cheaper_than_the_plan(data):
    """Bellman-Ford over every step that applies, priced by get_comm_cost alone."""
    links = {name: data.draw(st.tuples(*[st.sampled_from([0.5, 1, 30])] * 2)) for name in ("alpha", "beta")}
    mesh = Mesh(data.draw(st.tuples(*[st.integers(2, 4)] * 2)), **links)
    options = {
        "model": data.draw(st.sampled_from(["physical", "colossalai"])),
        "forward_only": data.draw(st.booleans()),
    }
    source = Layout(
        mesh, data.draw(st.sampled_from(all_specs(2, 2))), data.draw(st.tuples(*[st.integers(1, 50)] * 2))
    )
    best, todo, steps = {source: 0.0}, [source], list(every_step(mesh, 2))
    steps = [step for step in steps if options["model"] == "physical" or len(step.axes) == 1]
    while todo:
        here = todo.pop()
        for step in (s for s in steps if not why_not(s, here) and s.pattern.forward not in ("zero", "pad")):
            if step.pattern.forward in ("all_reduce", "reduce_scatter") and not set(step.axes) <= set(
                here.spec.partial
            ):
                continue
            there, cost = step.after(here), best[here] + get_comm_cost(here, step, **options)["total"]
            if cost < best.get(there, math.inf) - 1e-9:
                best[there] = cost
                todo.append(there)
    for target, cost in best.items():
        plan = plan_reshard(source, target.spec, **options)
        assert plan.target == target and plan.cost["total"] <= cost + 1e-6, plan


def test_the_way_round_that_a_greedy_search_misses():
    plan = plan_reshard(
        Layout(Mesh((2, 4), alpha=1, beta=1), "RS1", (1024, 1024)), "S01R", model="colossalai"
    )
    assert [str(layout.spec) for layout in plan.layouts] == ["RS1", "S0S1", "S01R"]
    assert plan_reshard(plan.source, "RS1").steps == () and "2 step(s)" in repr(plan)


def test_no_plan_costs_more_than_the_optimum_over_colossalais_moves():
    cases = colossalai_conversions()
    assert len(cases) == 72
    for source, case in cases:
        plan = plan_reshard(source, case["target"], model="colossalai")
        assert plan.cost["total"] <= case["optimal_total"] * (1 + 1e-11), case


def test_bad_requests():
    layout = Layout(Mesh(), "R", (4,))
    with pytest.raises(ValueError, match="no axis 1"):
        plan_reshard(layout, "S1")
    with pytest.raises(ValueError, match="'physical'"):
        plan_reshard(layout, "S0", model="ring")
    with pytest.raises(ValueError, match=r"holds \(4,\), not \(2,\)"):
        plan_reshard(layout, "R")(torch.ones(2))
    with pytest.raises(ValueError, match="cannot apply"):
        ReshardPlan(layout, [CommSpec(CommPattern.GATHER_FWD_SPLIT_BWD, 0, gather_dim=0)])


@pytest.mark.parametrize("shape", [(4,), (2, 2), (2, 3)])
def test_our_shards_are_dtensors_shards(clusters, shape):
    drawn = []

    @given(layouts(Mesh(shape)))
    def collect(layout):
        drawn.append(layout)

    def compare():
        from torch.distributed.tensor import DTensor, distribute_tensor

        device_mesh = Mesh(shape).to_device_mesh()
        assert Mesh.from_device_mesh(device_mesh) == Mesh(shape)
        for layout in drawn:
            full = randn(*layout.shape, dtype=torch.float32)
            whole = layout.with_spec(ShardingSpec(layout.spec.dims))
            theirs = distribute_tensor(full, device_mesh, whole.placements(), src_data_rank=None).to_local()
            assert torch.equal(theirs.flatten(), whole.shard(full).flatten()), layout
            assert theirs.shape == whole.local_shape() or not theirs.numel(), layout
            ours = DTensor.from_local(
                layout.shard(full), device_mesh, layout.placements(), shape=full.shape, stride=full.stride()
            )
            assert Layout.from_dtensor(ours) == layout
            if layout.spec.partial and full.numel():
                assert torch.equal(ours.full_tensor(), full), layout

    collect()
    clusters(math.prod(shape)).run(compare)


def test_what_dtensor_cannot_say_is_refused():
    with pytest.raises(ValueError, match="explicit sizes"):
        Layout(Mesh(2), "S0", (4,), sizes={0: (1, 3)}).placements()
