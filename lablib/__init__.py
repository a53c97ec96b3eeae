"""Model parallelism on live ranks: the library under the lablib course."""

import sys
from typing import Any

if sys.platform == "win32":
    raise ImportError("lablib's ranks need Linux or macOS. On Windows, install it inside WSL: wsl --install")

from . import comm, models  # noqa: F401 (the models register themselves)
from .checkpoints.export import export_pretrained
from .checkpoints.loading import load_sharded
from .checkpoints.saving import load_checkpoint, save_checkpoint
from .checkpoints.state import full_state_dict
from .comm import Mesh, trace
from .decoder.decoder import Decoder
from .decoder.machinery.options import PerRow
from .decoder.results import Generation, Token
from .layers.batches import shard_batch
from .layers.clipping import GradScaler, clip_grad_norm_
from .layers.dropout import ParallelDropout
from .layers.embedding import FeatureParallelEmbedding, VocabParallelEmbedding
from .layers.linear import ColumnParallelLinear, RowParallelLinear
from .layers.loss import vocab_parallel_cross_entropy
from .layers.optimizer import ShardedOptimizer
from .layers.record import no_sync, sequence_parallel
from .layers.ring_attention import ring_attention
from .models.t5_masks import T5Masks
from .models.t5_stage import T5Stage
from .moved import restore_old_names
from .pipeline.pipeline import Pipeline
from .pipeline.schedule import Schedule
from .pipeline.simulation import Simulation
from .pipeline.stages import Stages
from .planner.decoding import plan_decoding
from .planner.deployment import Deployment
from .planner.hardware import HARDWARE, Hardware
from .planner.machinery.measuring import measure_hardware
from .planner.memory import estimate_memory
from .planner.replay import replay
from .planner.replayed import Replay
from .planner.training import plan_training
from .policies import rules
from .policies.parallelize import parallelize
from .policies.policy import Policy, policy_for, register_policy
from .policies.stages import split_stages
from .policies.verify import verify
from .runtime.cluster import Cluster
from .runtime.dry_run import dry_run
from .runtime.errors import DeadlockError, RankError
from .sharding import patterns
from .sharding.calibration import calibrate
from .sharding.cost import collective_time, get_comm_cost, ring_cost
from .sharding.layout import Layout
from .sharding.machinery.parameters import shard_parameter
from .sharding.placement import layout_of
from .sharding.randomness import RandomStream
from .sharding.reshard import ReshardPlan, plan_reshard
from .sharding.spec import ShardingSpec
from .sharding.steps import CommPattern, CommSpec
from .solver.search import solve
from .solver.solution import Solution
from .solver.strategies import ShardingStrategy, StrategiesVector
from .transport.world import device, rank, world_size

# So that `from lablib.rules import Column` works, as `lablib.rules.Column` does.
sys.modules[f"{__name__}.rules"] = rules
sys.modules[f"{__name__}.patterns"] = patterns
restore_old_names()

__all__ = [
    "Cluster",
    "ColumnParallelLinear",
    "CommPattern",
    "CommSpec",
    "DeadlockError",
    "Decoder",
    "Deployment",
    "FeatureParallelEmbedding",
    "Generation",
    "GradScaler",
    "HARDWARE",
    "Hardware",
    "Layout",
    "Mesh",
    "ParallelDropout",
    "PerRow",
    "Pipeline",
    "Policy",
    "RandomStream",
    "RankError",
    "Replay",
    "ReshardPlan",
    "RowParallelLinear",
    "Schedule",
    "ShardedOptimizer",
    "ShardingSpec",
    "ShardingStrategy",
    "Simulation",
    "Solution",
    "Stages",
    "StrategiesVector",
    "T5Masks",
    "T5Stage",
    "Token",
    "VocabParallelEmbedding",
    "calibrate",
    "clip_grad_norm_",
    "collective_time",
    "comm",
    "device",
    "dry_run",
    "estimate_memory",
    "export_pretrained",
    "full_state_dict",
    "get_comm_cost",
    "layout_of",
    "load_checkpoint",
    "load_sharded",
    "measure_hardware",
    "no_sync",
    "parallelize",
    "patterns",
    "plan_decoding",
    "plan_reshard",
    "plan_training",
    "policy_for",
    "rank",
    "register_policy",
    "replay",
    "ring_attention",
    "ring_cost",
    "rules",
    "save_checkpoint",
    "sequence_parallel",
    "shard_batch",
    "shard_parameter",
    "solve",
    "split_stages",
    "trace",
    "verify",
    "vocab_parallel_cross_entropy",
    "world_size",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext lablib`: adds `%%ranks`, shortens lablib's errors, and lets layouts and the like draw themselves."""
    from .runtime import magic

    magic.register(shell)
    for kind in Mesh, Layout, Schedule, Solution:
        shell.display_formatter.formatters["image/png"].for_type(kind, _picture)


def _picture(value: Any) -> Any:
    from . import widgets

    try:
        return widgets.draw(value)._repr_png_()
    except ValueError:  # too large to draw: its text will do
        return None
