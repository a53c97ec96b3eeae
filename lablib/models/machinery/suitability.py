"""Can a block's own code work with a split? We read its source, and accept only what we know to be safe."""

import re
from collections.abc import Mapping

from torch import nn

from ...comm import Mesh
from ...policies.machinery.arguments import count_of
from ...policies.machinery.uses import CHUNK_OF_A_HEAD, Uses, uses_of_blocks
from ...policies.rules import Rule
from .plans import Block

# Operations that treat each feature alone. "" is arithmetic.
_ON_EACH_FEATURE = {
    "",
    "clamp",
    "clamp_",
    "clip",
    "contiguous",
    "float",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
}
# Those that transformers' attention uses on each head alone. "[]" is a slice, such as a head's rotated features.
_ON_EACH_HEAD = _ON_EACH_FEATURE | {
    "view", "reshape", "transpose", "flatten", "unsqueeze", "cat", "[]", "update", "attention_interface",
    "apply_rotary_pos_emb", "apply_rotary_emb", CHUNK_OF_A_HEAD,
}  # fmt: skip
_ACTIVATION = re.compile(r"[GR]eLU|GELU|SiLU|Sigmoid|Tanh|Mish|Identity")


def can_split(module: nn.Module, rules: Mapping[str, Rule]) -> bool:
    """Does its code only call these layers, and never read their weights?"""
    return _uses(module, rules, config=None) is not None


def can_pair(block: Block, rules: Mapping[str, Rule]) -> bool:
    """Does all that lies between the column layers and the row layer work on a rank's share alone?"""
    if not block.columns or len(block.rows) != 1:
        return False
    if block.is_attention and not _has_whole_groups(block):
        return False
    uses = _uses(block.module, rules, block.config)
    if uses is None or uses.unreadable or uses.into_rows != set(block.columns):
        return False
    if any(buffer.numel() > 1 for buffer in block.module.buffers()):  # it may have a number for each head
        return False
    layers = block.columns + block.rows
    others = {name for name, _ in block.module.named_parameters() if name.rpartition(".")[0] not in layers}
    if block.is_attention:
        return _treats_heads_alone(block, uses, others)
    return _treats_features_alone(block, uses) and not others


def _has_whole_groups(block: Block) -> bool:
    groups = count_of(block.key_value_heads, block.config)
    return bool(groups) and all(block.width(layer) % groups == 0 for layer in block.columns + block.rows)


def _treats_heads_alone(block: Block, uses: Uses, other_weights: set[str]) -> bool:
    """Its only other weights may be those of norms that all heads share, whose gradients we then sum."""
    norms = {name for name, child in uses.children.items() if "Norm" in type(child).__name__}
    for name in other_weights:
        is_for_one_head = block.module.get_parameter(name).numel() in (1, block.head_size)
        if not (name.rpartition(".")[0] in norms and name in uses.owing and is_for_one_head):
            return False
    # A norm's weight shows that it spans one head. For a norm without one, we have only the plan's word.
    if block.plan_gathers and any(not list(uses.children[name].parameters()) for name in norms):
        return False
    drops_whole_tensors = "dropout" in uses.on_whole_tensors  # it would get each rank's own mask
    return uses.operations <= _ON_EACH_HEAD and uses.children.keys() <= norms and not drops_whole_tensors


def _treats_features_alone(block: Block, uses: Uses) -> bool:
    allowed = set(_ON_EACH_FEATURE)
    if block.columns == ["gate_up_proj"]:
        if "chunk" not in uses.operations:  # then the two are not stored end to end
            return False
        allowed.add("chunk")
    only_activations = all(_ACTIVATION.search(type(child).__name__) for child in uses.children.values())
    return uses.operations <= allowed and only_activations


def _uses(module: nn.Module, rules: Mapping[str, Rule], config: object) -> Uses | None:
    try:
        return uses_of_blocks(module, rules, config, Mesh(tp=1)["tp"])
    except ValueError:
        return None
