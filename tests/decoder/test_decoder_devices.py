"""Which device a decoder goes on. Torch is only told that there are GPUs, so nothing is put on one."""

import pytest
import torch

from lablib import Decoder, Mesh
from lablib.decoder.machinery.devices import choose_device
from lablib.kernels import Kernels, measure_roofline
from lablib.transport import world

CPU = torch.device("cpu")


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(world, "_if_it_works", lambda gpu, wanted: gpu)
    monkeypatch.delenv("LABLIB_DEVICE", raising=False)


@pytest.mark.parametrize(
    ("setting", "wanted", "chosen"),
    [
        ("", None, "cuda:0"),
        ("cpu", None, "cpu"),
        ("cuda", None, "cuda:0"),
        ("cuda", "cpu", "cpu"),
        ("cpu", "cuda", "cuda:0"),
        ("", torch.device("cuda", 1), "cuda:1"),
    ],
)
def test_the_argument_decides_and_otherwise_the_setting(two_gpus, monkeypatch, setting, wanted, chosen):
    monkeypatch.setenv("LABLIB_DEVICE", setting)
    assert str(choose_device(wanted, Mesh(tp=1))) == chosen


@pytest.mark.parametrize("how", ["setting", "argument", "kernels"])
def test_the_cpu_beside_a_gpu(tiny, two_gpus, monkeypatch, how):
    if how == "setting":
        monkeypatch.setenv("LABLIB_DEVICE", "cpu")
    options = {"argument": {"device": "cpu"}, "kernels": {"kernels": Kernels(CPU, torch.float32)}}
    decoder = Decoder.from_pretrained(tiny.folder, **options.get(how, {}))
    assert (decoder.device, decoder.kernels) == (CPU, "torch" if how == "kernels" else "numba")
    assert decoder.generate([[3, 1, 4]], 4).tokens == tiny.decoder.generate([[3, 1, 4]], 4).tokens


def test_the_cpus_roofline_beside_a_gpu(two_gpus):
    assert min(measure_roofline(10**6, device="cpu")) > 1e7
    with pytest.raises(ValueError, match="device is 'cpu' or a GPU"):
        measure_roofline(10**6, device="meta")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device": "gpu"}, ValueError, "device is 'cpu', 'cuda'"),
        ({"device": "meta"}, ValueError, "device is 'cpu', 'cuda'"),
        ({"device": 0}, TypeError, "device is 'cpu', 'cuda'"),
        ({"device": "cuda:2"}, ValueError, "there is no cuda:2: torch sees 2 GPUs"),
        ({"device": "cuda:1", "mesh": Mesh(tp=2)}, ValueError, "a split decoder goes on its rank's device"),
        ({"device": "cuda", "kernels": Kernels(CPU, torch.float32)}, ValueError, "these kernels are for cpu"),
    ],
)
def test_a_device_that_will_not_do_is_refused(tiny, two_gpus, options, error, words):
    with pytest.raises(error, match=words):
        Decoder.from_pretrained(tiny.folder, **options)


@pytest.mark.parametrize(("kernels", "bytes_per_weight"), [("numba", 2), ("torch", 4)])
def test_bytes_per_token_follows_the_kernels(kernels, bytes_per_weight):
    decoder = Decoder.from_pretrained("EleutherAI/pythia-70m", device="cpu", kernels=kernels)
    c = decoder.config
    weights = c.width * (c.layers * (4 * c.width + 2 * c.inner) + c.vocabulary)
    assert decoder.bytes_per_token == pytest.approx(bytes_per_weight * weights, rel=0.01)
