"""`parallelize`: apply a policy's table to a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from ..comm import Axis, Mesh
from ..comm.mesh import all_ranks
from ..layers.base import ParallelModule
from ..layers.dropout import replace_plain_dropouts
from ..layers.machinery.copies import agree_on_copies
from ..layers.record import Record, check_same_mesh, record_of
from ..sharding.machinery.parameters import owes_a_sum
from ..sharding.placement import is_dtensor, is_split, layout_of
from ..sharding.randomness import agreed_seed
from .heads import adapt_generate, adapt_head
from .machinery.replacing import Replacement
from .policy import Policy, find_policy, policy_for
from .rules import Column, Rule

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model, mesh: Mesh, *, policy: Mapping[str, Rule] | None = None, gather_logits: bool = True
) -> Model:
    """Split `model` over the mesh's "tp" axis and average its gradients over "dp", in place. Every rank calls it.

    policy: the table to use. By default, the one registered for the model's class.
    gather_logits: if False, each rank's logits are its block of the vocabulary, and `labels=` uses the loss
        that never joins them.
    """
    check_mesh(mesh, "parallelize", ("dp", "tp"))
    split_over_tp(model, mesh, policy, gather_logits)
    Record(model, mesh)
    return model


def check_mesh(mesh: Mesh, who: str, roles: tuple[str, ...]) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"{who} takes a whole mesh, such as Mesh({roles[-1]}=4); got {mesh!r}")
    if mesh[roles].size != mesh.size:
        staged = "pp" not in roles and mesh["pp"].size > 1
        advice = "cut the model with split_stages" if staged else "name the axes"
        raise ValueError(
            f"{who} uses axes named {' and '.join(roles)}, and cannot use the rest of {mesh}: {advice}"
        )


def split_over_tp(model: Any, mesh: Mesh, table: Mapping[str, Rule] | None, gather_logits: bool) -> None:
    """A model with no policy is left whole, if that is all that the mesh asks for."""
    axis = mesh["tp"]
    policy = _choose_policy(model, mesh, table)
    owing = _check_policy(model, mesh, policy, gather_logits)

    agree_on_copies(_modules(model), all_ranks(mesh))
    if policy:
        _apply_policy(model, policy, axis, agreed_seed(all_ranks(mesh)))
    for name in owing:
        module, _, key = name.rpartition(".")
        owes_a_sum(model.get_submodule(module), key, axis)
    if mesh.size > 1:
        replace_plain_dropouts(_modules(model), axis)
    vars(model)["_sharded"] = True
    if mesh["tp", "pp"].size > 1 and hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_to_save
    if policy and axis.size > 1:
        _turn_off_fast_paths(model)
    if policy and hasattr(model, "generate") and hasattr(model, "generation_config"):
        adapt_generate(model, axis)
    if not gather_logits:
        adapt_head(model, axis)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    return {f"{name}." if name else "": module for name, module in model.named_modules()}


def _choose_policy(model: nn.Module, mesh: Mesh, table: Mapping[str, Rule] | None) -> Policy | None:
    policy = find_policy(model) if table is None else Policy(table)
    layers = [module for module in model.modules() if isinstance(module, ParallelModule)]
    if "_sharded" in vars(model) or (policy and layers):
        raise ValueError("this model is sharded already; load it again to shard it another way")
    if any(is_dtensor(p) or nn.parameter.is_lazy(p) for p in model.parameters()):
        raise ValueError(
            "parallelize needs plain weights: call it before fully_shard, and after lazy layers have run"
        )
    blocks = list(filter(is_split, model.parameters()))
    records = [record for record in map(record_of, model.modules()) if record and not record.implied]
    for theirs in [layer.axis.mesh for layer in layers] + [layout_of(p).mesh for p in blocks]:
        check_same_mesh(theirs, mesh)
    for record in records:
        check_same_mesh(record.mesh, mesh)
    if policy is None and mesh["tp"].size > 1 and not (layers or blocks):
        return policy_for(model)  # which says that there is none
    return policy


def _check_policy(
    model: nn.Module, mesh: Mesh, policy: Policy | None, gather_logits: bool
) -> tuple[str, ...]:
    """Any error must come while the model is still whole. Returns the whole weights that will owe a sum."""
    head = policy.match(model).get("lm_head") if policy else None
    if not gather_logits:
        if not (isinstance(head, Column) and hasattr(model, "config")):
            raise ValueError("gather_logits=False needs a model whose policy splits its lm_head")
        try:
            dataclasses.replace(head, gather_output=False)._check(model.lm_head, mesh["tp"])
        except ValueError as error:
            raise ValueError(f"gather_logits=False cannot apply to lm_head: {error}") from None
    return policy.preview(model, mesh)._owing if policy else ()


def _turn_off_fast_paths(model: nn.Module) -> None:
    """In eval mode, torch's encoder layer reads its children's weights and calls none, unless it has a hook."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(map(is_split, module.parameters())):
            module.register_forward_pre_hook(_refuse_nested_tensors)


def _refuse_nested_tensors(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if inputs and inputs[0].is_nested:
        raise ValueError(
            "split layers take no nested tensors: give TransformerEncoder enable_nested_tensor=False"
        )


def _refuse_to_save(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "save_pretrained would write only this rank's part; call export_pretrained(folder, model) on every rank"
    )


def _apply_policy(model: Any, policy: Policy, axis: Axis, seed: int) -> None:
    config = getattr(model, "config", None)
    replacements = []
    for name, rule in policy.match(model).items():
        module = model.get_submodule(name)
        new = rule.replace(module, config, axis, (seed, name))
        replacements.append(Replacement(model, name, rule, new, rule.layouts(module, config, axis)))
    split_already: set[Tensor] = set()  # a tied weight is split once, and stays tied
    for replacement in replacements:
        replacement.put_in(split_already)
