"""The shared checks on real GPUs. Random weights, no network and no Jupyter."""

import checks
import dtype_checks
import pytest
import torch
import torch.distributed as dist

from lablib import Cluster, DeadlockError, Mesh, RankError, comm, device, rank, world_size

pytestmark = pytest.mark.gpu
GPUS = torch.cuda.device_count()
SETUPS = {
    "nccl-one-gpu": (1, 1, "nccl"),
    "four-ranks-share-a-gpu": (4, 1, "gloo"),
    "nccl-several": (2, 2, "nccl"),
}


@pytest.fixture(scope="module", params=SETUPS)
def cluster(request):
    size, needed, backend = SETUPS[request.param]
    if needed > GPUS:
        pytest.skip(f"{request.param} needs {needed} GPU(s), and this machine has {GPUS}")
    torch.zeros(1, device="cuda")  # ranks must start even though their owner has touched CUDA
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: needed)
        started = Cluster(size, device="cuda")
    with started:
        assert all(backend in name for name in started.run(lambda: str(dist.get_backend())))
        yield started


@pytest.mark.parametrize(
    "check", [*checks.ALL, dtype_checks.every_kind_of_tensor], ids=lambda check: check.__name__
)
def test_matches_the_unsharded_result(cluster, check):
    cluster.run(check)


def test_tensors_live_on_the_gpu_and_come_home_on_the_cpu(cluster):
    for where, tensor in cluster.run(lambda: (device().type, torch.ones(2, device=device()))):
        assert (where, tensor.device.type) == ("cuda", "cpu")


def skips_a_collective():
    if rank():
        dist.all_reduce(torch.ones(2, device=device()))


def both_send():
    dist.send(torch.ones(1 << 20, device=device()), (rank() + 1) % world_size())


def sizes_differ():
    dist.all_reduce(torch.ones(4 + rank(), device=device()))


@pytest.mark.parametrize("mistake", [skips_a_collective, both_send, sizes_differ, lambda: 1 / 0])
def test_recovers_from_a_mistake(cluster, mistake):
    if cluster.size == 1 and mistake.__name__ != "<lambda>":
        pytest.skip("one rank cannot deadlock")
    with pytest.raises(RankError if mistake.__name__ == "<lambda>" else DeadlockError):
        cluster.run(mistake)
    total = cluster.run(
        lambda: comm.all_reduce(torch.ones((), device=device()), Mesh(world_size())[0]).item()
    )
    assert total == [cluster.size] * cluster.size
