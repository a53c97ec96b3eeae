"""The seconds that a stage's messages take, and that a whole pipeline takes."""

import functools

from ..comm import Axis, Mesh
from ..pipeline.schedule import Schedule
from ..sharding.cost import collective_time
from .work import Work

_one_f_one_b = functools.lru_cache(32)(Schedule.one_f_one_b)  # many meshes have the same pipeline


def pipeline_seconds(stage_seconds: list[float], microbatches: int) -> float:
    """A step under 1F1B, given the time that each stage spends on one microbatch, forward and backward.

    It is simulated until the pipeline is full. After that, each microbatch adds the slowest stage's time.
    """
    simulated = min(microbatches, len(stage_seconds))
    forward = [seconds / 3 for seconds in stage_seconds]
    backward = [2 * seconds / 3 for seconds in stage_seconds]
    run = _one_f_one_b(len(stage_seconds), simulated).simulate(forward=forward, backward=backward)
    return run.duration + (microbatches - simulated) * max(stage_seconds)


def tp_seconds(stage: Work, tp: Axis) -> float:
    """A stage's collectives, for one microbatch."""
    average_bytes = stage.reduced / stage.all_reduces
    seconds = stage.all_reduces * collective_time("all_reduce", average_bytes, tp)
    if stage.gathered:
        seconds += collective_time("all_gather", stage.gathered, tp)
    return seconds


def send_seconds(nbytes: int, pp: Axis) -> float:
    """One message to a neighbouring stage."""
    if nbytes == 0:
        return 0
    alpha, beta = pp.mesh.link(pp.dims[0], "send")
    return alpha + beta * nbytes


def tied_seconds(stages: list[Work], itemsize: int, pp: Axis) -> float:
    """The all-reduce in which the stages that hold the same table sum its gradients."""
    holders = [stage for stage in stages if stage.tied]
    if not holders:
        return 0
    alpha, beta = pp.mesh.link(pp.dims[0], "all_reduce")
    ring = Mesh(len(holders), alpha=alpha, beta=beta)
    return collective_time("all_reduce", holders[0].tied * itemsize, ring[0])
