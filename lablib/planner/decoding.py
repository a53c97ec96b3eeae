"""`plan_decoding`: note the decoder's launches for one layer, replay them, and work out a token on every mesh."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm import Mesh
from ..decoder.machinery.config_files import JsonConfig
from .deployment import Deployment, Ranking, rank_meshes
from .hardware import Hardware, find_hardware
from .machinery.checks import check_decoding, check_decoding_mesh
from .machinery.decoder_recording import DecoderRecording, Feed, decoder_config, parts_for, record_decoder
from .machinery.limits import limit_decoding
from .machinery.meshes import given_mesh, meshes_of
from .machinery.outline import settings_of
from .machinery.recipes import decoding_code
from .memory import Memory
from .timing import Seconds, divide_up, pass_seconds, send_seconds

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Stage = tuple[tuple[str, int], ...]  # its parts, each with how many of them it has


class Service(NamedTuple):
    model: JsonConfig
    batch: int
    length: int
    dtype: torch.dtype


def plan_decoding(
    config: "PreTrainedConfig",
    devices: int,
    hardware: str | Hardware = "H100",
    *,
    batch: int,
    length: int,
    dtype: torch.dtype = torch.bfloat16,
    mesh: Mesh | None = None,
) -> Ranking:
    """The meshes on which `Decoder` can generate, the most tokens per second first. A step is one new token.

    batch: the rows that each replica serves at once. Replicas never talk, so each has a batch of its own.
    length: the tokens that each row has in the cache.
    mesh: plan only this one, whether it fits or not.
    """
    check_decoding(config, dtype, devices=devices, batch=batch, length=length)
    machine = find_hardware(hardware)
    service = Service(decoder_config(settings_of(config)), batch, length, dtype)

    price = functools.partial(price_decoding, service, machine)
    if mesh is not None:
        return Ranking([price(given_mesh(mesh, devices, machine))], dropped={})
    meshes = meshes_of(devices, machine)
    limit_decoding(meshes, service.model.config.layers)
    return rank_meshes(meshes, price, machine.memory)


def price_decoding(service: Service, hardware: Hardware, mesh: Mesh) -> Deployment:
    """One token for all of a replica's rows, and the first token of one prompt."""
    check_decoding_mesh(service.model.config, mesh)
    recording = record_decoder(service.model, mesh["tp"].size, service.dtype)
    stages = _stages(service.model, mesh["pp"].size)
    replayed = dataclasses.replace(hardware, launch=0)  # a server captures its launches as one CUDA graph
    timed = functools.partial(_stage_seconds, recording, stages, replayed, mesh)

    # Microbatches keep all stages busy, but each reads the weights again. So try with and without.
    options = []
    for microbatches in sorted({1, min(len(stages), service.batch)}):
        feed = Feed(rows=divide_up(service.batch, microbatches), new=1, length=service.length)
        seconds = timed(feed)
        slowest = max(seconds, key=_total)
        # A token must pass every stage before the next can start, and every stage must serve all microbatches.
        latency = max(sum(map(_total, seconds)), microbatches * _total(slowest))
        options.append((latency, microbatches, feed, slowest))
    latency, microbatches, feed, slowest = min(options, key=lambda option: option[0])
    times = {"compute": microbatches * slowest["kernels"], "tp": microbatches * slowest["tp"]}
    times["pp"] = max(0, latency - times["compute"] - times["tp"])
    times["dp"] = 0

    parts = parts_for(recording, feed)
    memory = []
    nbytes = []
    flops = 0
    for number, stage in enumerate(stages):
        weights = sum(count * recording.weights[name] for name, count in stage)
        if len(stages) == 1:
            weights -= recording.tied
        cache = service.batch * service.length * dict(stage)["layer"] * recording.cache
        memory.append(Memory(weights, gradients=0, optimizer=0, activations=cache))
        onward = feed.rows * recording.hidden if number < len(stages) - 1 else 0
        reduced = sum(count * parts[name].nbytes["tp"] for name, count in stage)
        nbytes.append({"dp": 0, "pp": microbatches * onward, "tp": microbatches * reduced})
        flops += microbatches * sum(count * parts[name].flops for name, count in stage)

    return Deployment(
        mesh,
        microbatches,
        mesh["dp"].size * service.batch,
        times,
        tuple(memory),
        tuple(nbytes),
        mfu=flops / len(stages) / latency / hardware.flops,
        first_token=sum(map(_total, timed(Feed(rows=1, new=service.length, length=service.length)))),
        fits=max(map(sum, memory)) <= hardware.memory,
        code=decoding_code(mesh, microbatches, service.dtype),
    )


@functools.lru_cache(maxsize=256)
def _stages(model: JsonConfig, count: int) -> list[Stage]:
    stages: list[Stage] = [(("layer", len(layers)),) for layers in model.config.stages(count)]
    stages[0] += (("embedding", 1),)
    stages[-1] += (("head", 1),)
    return stages


def _stage_seconds(
    recording: DecoderRecording, stages: list[Stage], hardware: Hardware, mesh: Mesh, feed: Feed
) -> list[Seconds]:
    """Each stage's time for one pass, with its message to the next."""
    parts = parts_for(recording, feed)
    work = {
        stage: pass_seconds([(parts[name], n) for name, n in stage], hardware, mesh) for stage in set(stages)
    }
    seconds = []
    for number, stage in enumerate(stages):
        following = min(number + 1, len(stages) - 1)
        onward = send_seconds(feed.rows * feed.new * recording.hidden, number, following, hardware, mesh)
        seconds.append({"tp": 0.0, **work[stage], "pp": onward})
    return seconds


def _total(seconds: Seconds) -> float:
    return sum(seconds.values())
