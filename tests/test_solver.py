import functools
import itertools
import math
import pickle
import re

import checks
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import randn, seeded, tiny_neox, token_ids, twin
from models import Block, Lambda
from torch import nn
from torch.nn.attention import sdpa_kernel

from lablib import (
    Mesh,
    RankError,
    StrategiesVector,
    clip_grad_norm_,
    comm,
    layout_of,
    plan_reshard,
    rank,
    solve,
)
from lablib.solver.search import Problem
from lablib.solver.solution import Solution


def meta(make, *shape, requires_grad=False):
    with torch.device("meta"):
        return make(), (torch.empty(shape, requires_grad=requires_grad),)


def test_a_matmul_on_a_2d_mesh_has_sixteen_strategies_and_each_owes_the_right_sums():
    expected = {"RR = RR x RR": ((), (), ()), "S01R = S01R x RR": ((), (), (0, 1))}
    expected |= {"RR = RS01 x S01R": ((0, 1), (), ()), "RS01 = RR x RS01": ((), (0, 1), ())}
    for a, b in (0, 1), (1, 0):  # name: the axes to sum y, dx and dW over
        expected[f"S{a}S{b} = S{a}R x RS{b}"] = (), (b,), (a,)
        expected[f"S{a}R = S{a}S{b} x S{b}R"] = (b,), (), (a,)
        expected[f"RS{b} = RS{a} x S{a}S{b}"] = (a,), (b,), ()
        expected[f"RR = RS{a} x S{a}R"] = (a,), (), ()
        expected[f"RS{a} = RR x RS{a}"] = (), (a,), ()
        expected[f"S{a}R = S{a}R x RR"] = (), (), (a,)
    for name, make in ("matmul", lambda: Lambda(torch.matmul, (8, 8))), ("linear", lambda: nn.Linear(8, 8)):
        vector = solve(*meta(make, 8, 8), Mesh((2, 2))).vectors[name]
        assert len(vector) == 16 and {s.name: (s.sum_axes, *s.grad_axes[:2]) for s in vector} == expected


def test_the_fields_of_a_strategy_by_hand():
    mesh = Mesh(2, alpha=1, beta=1)
    solution = solve(*meta(lambda: nn.Linear(4, 6, bias=False), 8, 4, requires_grad=True), mesh, flops=1)
    vector = solution.vectors["linear"]
    row = next(s for s in vector if s.name == "RR = RS0 x S0R")
    assert (row.compute_cost, row.communication_cost, row.memory_cost) == (3 * 8 * 4 * 6, 2 + 192, 192)
    assert row.resharding_costs[0] == [1 + 64]  # a free split, whose backward gathers
    assert [node.name for node in vector.in_nodes] == ["input", "weight"]
    assert [node.op for node in vector.following_nodes] == ["output"]
    assert StrategiesVector(vector.node).strategies is not StrategiesVector(vector.node).strategies


def test_check_merge():
    def function(x, w):
        y = F.layer_norm(torch.relu(x @ w), (8,)).view(8, 2, 4).transpose(1, 2)
        return torch.softmax(y, -1) + y * 2

    vectors = solve(*meta(lambda: Lambda(function, (8, 8)), 8, 8), Mesh(2)).vectors
    assert {name for name, vector in vectors.items() if vector.check_merge()} == {
        "relu",
        "view",
        "transpose",
        "mul",
    }
    assert all(not s.output_sharding_spec.dims[-1] for s in vectors["softmax"])


def brute_force(solution):
    """(seconds, bytes) of every assignment of strategies to nodes, from the public fields and plan_reshard."""
    vectors, mesh = list(solution.vectors.values()), solution.mesh
    total = np.zeros([*map(len, vectors), 2])
    place = {vector.node: i for i, vector in enumerate(vectors)}

    def along(*axes):
        return [len(vectors[i]) if i in axes else 1 for i in range(len(vectors))] + [2]

    for v, vector in enumerate(vectors):
        total += np.reshape(
            [(s.compute_cost + s.communication_cost, s.memory_cost) for s in vector], along(v)
        )
        for i, node in enumerate(vector.in_nodes):
            edge = []
            for made, strategy in itertools.product(vectors[place[node]], vector):
                source = solution.layout(node.name).with_spec(made.output_sharding_spec)
                plan = plan_reshard(source, strategy.input_shardings[i], forward_only=not node.needs_grad)
                edge.append(
                    (plan.cost["total"], max(map(plan.target.nbytes, range(mesh.size))) if plan.steps else 0)
                )
            total += np.reshape(edge, along(place[node], v))
    return total.reshape(-1, 2)


SMALL = {
    "mlp": (lambda x, a, b: torch.relu(x @ a) @ b, [(16, 64), (64, 16)], Mesh(4, alpha=1e-6, beta=1e-9)),
    "residual": (
        lambda x, a, b: (y := x @ a) + torch.softmax(y, -1) @ b,
        [(16, 48), (48, 48)],
        Mesh(3, beta=1e-9),
    ),
    "tied": (
        lambda x, a: torch.tanh(x @ a) @ a,
        [(16, 16)],
        Mesh((2, 3), alpha=(1e-5, 1e-7), beta=(1e-8, 1e-10)),
    ),
    "grid": (
        lambda x, a, b: x @ a @ b,
        [(16, 40), (40, 8)],
        Mesh((2, 2), alpha=(1e-5, 1e-7), beta=(1e-9, 1e-8)),
    ),
}


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("flops", [1e8, 1e10])
def test_the_solver_equals_brute_force_at_every_budget(name, flops):
    function, shapes, mesh = SMALL[name]
    model, inputs = meta(lambda: Lambda(function, *shapes), 24, 16, requires_grad=True)
    problem = Problem(model, inputs, mesh, flops=flops, fold=False)
    plans = brute_force(problem.solve())
    least = int(plans[:, 1].min())
    for budget in [*np.linspace(least, problem.solve().memory, 5), math.inf]:
        solution = problem.solve(budget, time_limit=600)
        assert solution.memory <= budget
        assert solution.cost == pytest.approx(plans[plans[:, 1] <= budget, 0].min(), rel=1e-9)
    assert solve(model, inputs, mesh, flops=flops).cost == pytest.approx(
        plans[:, 0].min(), rel=0.01
    )  # folded
    with pytest.raises(ValueError, match=f"least that would do is memory_budget={least:_}"):
        problem.solve(least - 1)


# 4 ranks of 1 TFLOP/s, on a link of 2 microseconds and 100 GB/s. The block is 256 wide with 8 heads, in float64.
MESH, FLOPS = Mesh(4, alpha=2e-6, beta=1e-11), 1e12


def block(qkv):
    return seeded(lambda: Block(256, 8, qkv))


@pytest.mark.parametrize("qkv", ["separate", "split", "view"])
def test_a_tight_budget_finds_megatrons_plan_and_it_runs(four, qkv):
    """One sequence of 16 tokens. The weights take 6.3 MB, and a rank may use 2.2 MB."""
    model, x = block(qkv), randn(1, 16, 256).requires_grad_()
    solution = solve(model, (x,), MESH, memory_budget=2.2e6, flops=FLOPS)
    chosen = {
        v.node.label: solution.strategies[name].name
        for name, v in solution.vectors.items()
        if v.node.op == "linear"
    }
    rows = {"out", "down"}
    assert chosen == {name: "RRR = RRS0 x S0R" if name in rows else "RRS0 = RRR x RS0" for name in chosen}
    forward, _ = four.run(checks.applied, solution, model, (x,))[0]
    assert forward == {"all_reduce": 2} and not solution.replicated


def test_a_large_batch_with_room_to_spare_finds_data_parallelism_and_it_runs(four):
    """128 sequences of 16 tokens, and 1 GB a rank."""
    model, x = block("separate"), randn(128, 16, 256)
    solution = solve(model, (x,), MESH, memory_budget=1e9, flops=FLOPS)
    assert {s.name for n, s in solution.strategies.items() if n.startswith("linear")} == {"S0RR = S0RR x RR"}
    assert four.run(checks.applied, solution, model, (x,))[0] == ({"all_gather": 1}, {"all_reduce": 16})


def in_place(x, w):
    y = x @ w
    y[:, 0] = 1
    y += x
    return y.relu_()


OPERATIONS = {
    "linear": (lambda x, w, b: F.linear(x, w, b), (3, 4, 5), [(7, 5), (7,)]),
    "batched": (lambda x, w: x @ w, (4, 2, 3, 5), [(1, 5, 4)]),
    "vector": (lambda x, w: x @ w, (4, 5), [(5,)]),
    "einsum": (lambda x, w: torch.einsum("btk,hk->bht", x, w), (4, 2, 5), [(3, 5)]),
    "broadcast": (lambda x, a, b: (x + a) * b, (4, 1, 5), [(4, 5), (4, 1)]),
    "square": (lambda x: x * x, (4, 5), []),
    "softmax": (lambda x: torch.softmax(x, 1), (4, 3, 5), []),
    "norms": (lambda x, a, b: F.rms_norm(F.layer_norm(x, (5,), a, b), (3, 5)), (4, 3, 5), [(5,), (5,)]),
    "mean": (lambda x: x.mean(-1, keepdim=True) + x.sum(0), (4, 4, 3), []),
    "reshape": (lambda x: x.view(2, 4, 4, 3).permute(2, 0, 3, 1).reshape(8, 1, 12).squeeze(), (8, 12), []),
    "pieces": (lambda x: torch.cat([*x.chunk(2, 1)[::-1], x[:, 1:3]], 1).t()[0], (5, 6), []),
    "expand": (lambda x: x.unsqueeze(1).expand(4, 4, 5).contiguous(), (4, 5), []),
    "fused": (lambda x, w, b: math.prod(F.linear(x, w, b).split([4, 4, 4], -1)), (4, 5), [(12, 5), (12,)]),
    "masked": (lambda x, m: F.scaled_dot_product_attention(x, x * 2, x, m), (2, 4, 4, 3), [(4, 1, 4)]),
    "in place": (in_place, (4, 4), [(4, 4)]),
    "no rule": (lambda x, w: torch.sort(x @ w)[0], (4, 4), [(4, 4)]),
}


def every_strategy(model, inputs, mesh):
    """Solutions that between them use each strategy of each node, with odd conversions in between."""
    problem = Problem(model, inputs, mesh, fold=False)
    best = problem.solve()
    for shift in range(max(map(len, best.vectors.values()))):
        picks = {
            leader: (shift + 3 * i) % len(problem.vectors[leader])
            for leader, i in problem.decision_of.items()
        }
        chosen = {
            n.name: problem.vectors[n][own[picks[leader]]] for n, (leader, own) in problem.follows.items()
        }
        yield Solution(mesh, best.vectors, chosen, 0, 0, 0, best._examples)


@pytest.mark.parametrize("name", [*OPERATIONS, "embedding"])
@pytest.mark.parametrize("mesh", [Mesh(2), pytest.param(Mesh((2, 2)), marks=pytest.mark.full)], ids=str)
def test_every_strategy_of_every_rule_matches_torch(clusters, name, mesh):
    if name == "embedding":
        model, x = seeded(lambda: nn.Embedding(7, 5, padding_idx=4)), token_ids(4, 5, vocabulary=7)
    else:
        function, shape, weights = OPERATIONS[name]
        model, x = seeded(lambda: Lambda(function, *weights)), randn(*shape).requires_grad_()
    solutions = list(every_strategy(model, (x,), mesh))
    assert len(solutions) > 1 and bool(solutions[0].replicated) == (name in ("no rule", "in place"))
    clusters(mesh.size).run(lambda: [checks.applied(solution, model, (x,)) for solution in solutions])


def test_a_transformers_model_on_a_grid_and_the_modelled_cost_is_that_of_the_traced_calls(four):
    mesh = Mesh((2, 2), alpha=(1e-6, 2e-6), beta=(1e-9, 1e-10))
    model, ids = (
        tiny_neox(vocab_size=64, intermediate_size=64, num_hidden_layers=1, use_cache=False),
        token_ids(4, 8),
    )
    solution = solve(model, (ids,), mesh, flops=1e8)
    assert any(solution.layout(name).spec.axes for name, _ in model.named_parameters())
    talking = four.run(checks.applied, pickle.loads(pickle.dumps(solution)), model, (ids,), price=True)[0]
    assert talking == pytest.approx(solution.cost - sum(s.compute_cost for s in solution.strategies.values()))


def merged_heads(x, w, merge):
    heads = (x @ w).view(2, 4, 2, 8).transpose(1, 2)
    return merge(F.scaled_dot_product_attention(heads, heads * 2, heads).transpose(1, 2))


MERGES = {
    "view": lambda y: y.contiguous().view(2, 4, 16),
    "strides matter": lambda y: y.contiguous().as_strided((8, 16), (16, 1)),
    "then in place": lambda y: (y.reshape(2, 4, 16) * 2).relu_().view(8, 16).clone(),
}


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize(
    "solved_with, applied_with", [("MATH", "FLASH_ATTENTION"), ("FLASH_ATTENTION", "MATH")]
)
def test_a_plan_fits_a_device_whose_attention_has_other_strides(two, merge, solved_with, applied_with):
    """The CPU's two attention kernels differ as the CPU's and a GPU's can."""
    model = seeded(lambda: Lambda(functools.partial(merged_heads, merge=MERGES[merge]), (16, 16)))
    x = randn(2, 4, 16).requires_grad_()
    with sdpa_kernel(getattr(torch.nn.attention.SDPBackend, solved_with)):
        solution = solve(model, (x,), Mesh(2, alpha=0), flops=1e3)
    assert solution.layout("scaled_dot_product_attention").spec.axes

    def run():
        with sdpa_kernel(getattr(torch.nn.attention.SDPBackend, applied_with)):
            checks.applied(solution, model, (x,))

    two.run(run)


@pytest.mark.parametrize("merge", MERGES)
def test_a_plan_from_the_meta_device_fits_the_cpu(two, merge):
    model = seeded(lambda: Lambda(functools.partial(merged_heads, merge=MERGES[merge]), (16, 16)))
    x = randn(2, 4, 16)
    solution = solve(twin(model).to("meta"), (x.to("meta"),), Mesh(2, alpha=0), flops=1e3)
    two.run(checks.applied, solution, model, (x,))


def test_an_operation_with_no_rule_is_named():
    solution = solve(*meta(lambda: Lambda(lambda x, w: torch.cummax(x @ w, 0)[0], (8, 8)), 8, 8), Mesh(2))
    assert solution.replicated == ["cummax"] and re.search("cummax.*no rule: runs replicated", repr(solution))


def test_memory_counts_gradients_and_optimiser_on_request():
    sizes = [
        solve(*meta(lambda: nn.Linear(8, 8), 2, 8), Mesh(), optimizer=o).memory for o in (None, "sgd", "adam")
    ]
    assert sizes == [2 * 64 + copies * 72 * 4 for copies in (1, 2, 4)]


def test_dropout_agrees_where_it_is_replicated_whatever_each_ranks_seed(two):
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 64), nn.Dropout(0.5)), torch.ones(64, 64)

    def outputs(solution):
        torch.manual_seed(rank())
        sharded = solution.apply(model)
        y, again = sharded(x), sharded(x)
        assert torch.equal(y, comm.broadcast(y, solution.mesh[0])) and not torch.equal(y, again)
        assert not torch.equal(y[:32] == 0, y[32:] == 0) and not torch.equal(y[:, :32] == 0, y[:, 32:] == 0)
        with pytest.raises(RuntimeError, match="eval"):
            sharded.eval()(x)

    for solution in every_strategy(model, (x,), Mesh(2)):
        two.run(outputs, solution)


def test_batch_norm_trains_and_a_copy_is_independent_and_clipping_sees_the_whole_model(two):
    model, x = seeded(lambda: nn.Sequential(nn.Linear(40, 6), nn.BatchNorm1d(6))), randn(8, 40)

    def run(solution):
        first = solution.apply(model)
        sharded = twin(first)
        for m in sharded, model:
            m(x).backward(randn(8, 6))
        assert first[0].weight.grad is None and layout_of(first[0].weight).spec.axes
        torch.testing.assert_close(sharded[1].state_dict(), model[1].state_dict())
        torch.testing.assert_close(
            clip_grad_norm_(sharded, 1), nn.utils.clip_grad_norm_(model.parameters(), 1)
        )

    two.run(run, solve(model, (x,), Mesh(2, alpha=0), flops=1e3))


def test_bad_input_names_its_cause(two):
    model, x = nn.Linear(4, 4), torch.ones(2, 4)
    for arguments, options, words in [
        ((model, x, Mesh(2)), {}, "tuple of example inputs"),
        ((model, (x,), 2), {}, "whole Mesh"),
        ((model, (x,), Mesh(2)), {"memory_budget": -1}, "positive"),
        ((model, (x,), Mesh(2)), {"optimizer": "lion"}, "adam"),
        ((model, (x.t(),), Mesh(2)), {}, "cannot trace"),
        ((Lambda(lambda x: x if x.sum() > 0 else -x), (x,), Mesh(2)), {}, "cannot trace"),
        ((Lambda(lambda x: x[x > 0]), (x,), Mesh(2)), {}, "fixed shapes"),
        ((Lambda(lambda x: x.add_(1)), (x,), Mesh(2)), {}, "writes into its inputs"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            solve(*arguments, **options)
    solution = solve(model, (x,), Mesh(2))
    with pytest.raises(RankError, match="another graph or other shapes"):
        two.run(solution.apply, nn.Linear(4, 5))
    with pytest.raises(RankError, match=r"solved for inputs of shapes \[\(2, 4\)\]"):
        two.run(lambda: solution.apply(model)(torch.ones(3, 4)))
