"""One answer to each of lab 01's exercises, and at the end the mistakes that the checker must catch."""

import math

import torch

from lablib import Layout, Mesh, ShardingSpec, collective_time, comm, patterns, plan_reshard


def ring_reduce_scatter(x, mesh):
    axis = mesh[0]
    n, me = axis.size, axis.index
    blocks = x.chunk(n)
    total = blocks[(me - 1) % n]
    for step in range(n - 1):
        arrived = comm.send_recv(total, axis, dst=(me + 1) % n, src=(me - 1) % n)
        total = arrived + blocks[(me - 2 - step) % n]
    return total


def ring_all_reduce(x, mesh):
    axis = mesh[0]
    n, me = axis.size, axis.index
    blocks = {me: ring_reduce_scatter(x, mesh)}
    for step in range(n - 1):  # ring_all_gather, written out
        passing = blocks[(me - step) % n]
        blocks[(me - step - 1) % n] = comm.send_recv(passing, axis, dst=(me + 1) % n, src=(me - 1) % n)
    return torch.cat([blocks[i] for i in range(n)])


def local_shape(mesh_shape, spec, shape):
    dims = ShardingSpec.parse(spec).dims
    return tuple(length // math.prod(mesh_shape[axis] for axis in axes) for length, axes in zip(shape, dims))


def sharded_matmul(x, w, mesh):
    return comm.all_reduce(x @ w, mesh[1])  # S0R+P1 becomes S0R


def split_softmax(x, mesh):
    largest = comm.all_reduce(x.amax(-1, keepdim=True), mesh[0], op="max")
    exps = torch.exp(x - largest)
    return exps / comm.all_reduce(exps.sum(-1, keepdim=True), mesh[0])


def all_reduce_time(nbytes, n, alpha, beta):
    return 2 * (n - 1) * (alpha + beta * nbytes / n)


def gather_rows(x, mesh):
    axis = mesh[0]

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return comm.all_gather(x, axis)

        @staticmethod
        def backward(ctx, grad):
            return grad.chunk(axis.size)[axis.index]

    return Gather.apply(x)


def rows_to_columns(x, mesh):
    return comm.all_to_all(x, mesh[0], split_dim=1, cat_dim=0)


def beat_greedy(x, mesh):
    x = patterns.split_fwd_gather_bwd(x, mesh[0], dim=0)  # S0S1
    return patterns.all2all_fwd_all2all_bwd(x, mesh[1], gather_dim=1, shard_dim=0)  # S01R


def product_spec(x, w):
    (rows, inner), (_, columns) = ShardingSpec.parse(x).dims, ShardingSpec.parse(w).dims
    return ShardingSpec((rows, columns), inner)


def mlp_on_a_grid(x, a, b, mesh):
    x = patterns.identity_fwd_allreduce_bwd(x, mesh[1])
    a = patterns.identity_fwd_allreduce_bwd(a, mesh[0])
    b = patterns.identity_fwd_allreduce_bwd(b, mesh[0])
    return patterns.allreduce_fwd_identity_bwd(torch.relu(x @ a) @ b, mesh[1])


def _shift(x, axis):
    return comm.send_recv(x, axis, dst=(axis.index + 1) % axis.size, src=(axis.index - 1) % axis.size)


def _whole_tensor_round_the_ring(x, mesh):
    total = x
    for _ in range(mesh.size - 1):
        total = _shift(total, mesh[0]) + x
    return total


def _leftwards(x, mesh):
    n, me = mesh[0].size, mesh[0].index
    blocks = x.chunk(n)
    total = blocks[(me + 1) % n]
    for step in range(n - 1):
        arrived = comm.send_recv(total, mesh[0], dst=(me - 1) % n, src=(me + 1) % n)
        total = arrived + blocks[(me + 2 + step) % n]
    return total


def _undivided(x, mesh):
    return (x - comm.all_reduce(x.amax(-1, keepdim=True), mesh[0], op="max")).exp()


def _softmax_below(largest, x, mesh):
    exps = (x - comm.all_reduce(largest, mesh[0], op="max")).exp()
    return exps / comm.all_reduce(exps.sum(-1, keepdim=True), mesh[0])


def _planned(x, mesh, source, shape, target):
    return plan_reshard(Layout(mesh, source, shape), target)(x)


def _by_way_of_rr(x, mesh):
    x = patterns.gather_fwd_split_bwd(x, mesh[1], dim=1)
    return patterns.split_fwd_gather_bwd(x, mesh[0, 1], dim=0)


# exercise: [(a typical wrong answer, words that the checker must say)]
MISTAKES = {
    "ring_reduce_scatter": [
        (_leftwards, "may send only to rank 1. Your ring turns the other way"),
        (lambda x, mesh: _shift(ring_reduce_scatter(x, mesh), mesh[0]), "on rank 0 has the block of rank 3"),
        (lambda x, mesh: comm.reduce_scatter(x, mesh[0]), "allows only send, recv"),
        (lambda x, mesh: comm.send(x, mesh[0], (mesh[0].index + 1) % 4), "each rank sends first"),
    ],
    "ring_all_reduce": [(_whole_tensor_round_the_ring, "sends 288 bytes, and the budget is 144")],
    "local_shape": [
        (
            lambda mesh_shape, spec, shape: Layout(Mesh(mesh_shape), spec, shape).local_shape(0),
            "borrows Layout",
        ),
        (lambda mesh_shape, spec, shape: (shape[0] // mesh_shape[0], shape[1]), "each rank holds"),
    ],
    "sharded_matmul": [
        (lambda x, w, mesh: x @ w, "the sum over mesh axis 1 is still owed"),
        (lambda x, w, mesh: comm.all_reduce(sharded_matmul(x, w, mesh), mesh[1]), "2 times too large"),
    ],
    "split_softmax": [
        (_undivided, "never divided"),
        (lambda x, mesh: _softmax_below(x.amax(-1, keepdim=True).relu(), x, mesh), "far below zero"),
        (lambda x, mesh: _softmax_below(x.max(), x, mesh), "when the"),
        (lambda x, mesh: torch.softmax(x, -1), "it is the whole row that must"),
        (
            lambda x, mesh: x.exp() / comm.all_reduce(x.exp().sum(-1, keepdim=True), mesh[0]),
            "NaN or infinity",
        ),
        (
            lambda x, mesh: torch.softmax(comm.all_gather(x, mesh[0], dim=1), -1).chunk(4, 1)[mesh[0].index],
            "budget",
        ),
    ],
    "all_reduce_time": [
        (lambda *arguments: all_reduce_time(*arguments) / 2, "That is one lap"),
        (lambda nbytes, n, alpha, beta: all_reduce_time(nbytes // n * n, n, alpha, beta), "the ring takes"),
        (
            lambda nbytes, n, alpha, beta: collective_time(
                "all_reduce", nbytes, Mesh(n, alpha=alpha, beta=beta)[0]
            ),
            "borrows collective_time",
        ),
        (lambda nbytes, n, alpha, beta: alpha + beta * nbytes, "the ring takes"),
    ],
    "gather_rows": [
        (lambda x, mesh: comm.all_gather(x, mesh[0]), "no gradient reaches x"),
        (lambda x, mesh: patterns.gather_fwd_split_bwd(x, mesh[0], dim=0), "borrows gather_fwd_split_bwd"),
        (lambda x, mesh: gather_rows(4 * x - 3 * x.detach(), mesh), "4 times too large"),
    ],
    "rows_to_columns": [
        (lambda x, mesh: _planned(x, mesh, "S0R", (8, 12), "RS0"), "borrows plan_reshard"),
        (lambda x, mesh: comm.all_gather(x, mesh[0]).chunk(4, 1)[mesh[0].index], "sends 576 bytes"),
        (lambda x, mesh: comm.all_gather(x, mesh[0]), "That is the whole tensor"),
    ],
    "beat_greedy": [
        (lambda x, mesh: _planned(x, mesh, "RS1", (8, 8), "S01R"), "borrows plan_reshard"),
        (_by_way_of_rr, "the answer is right, but"),
    ],
    "product_spec": [(lambda x, w: ShardingSpec(product_spec(x, w).dims), "+P")],
    "mlp_on_a_grid": [
        (
            lambda x, a, b, mesh: patterns.allreduce_fwd_identity_bwd(torch.relu(x @ a) @ b, mesh[1]),
            "the gradient of x on rank 0 is",
        )
    ],
}
