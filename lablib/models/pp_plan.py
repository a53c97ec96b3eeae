"""Any other model of transformers: stages from the `base_model_pp_plan` in its config.

The plan lists the base model's modules in the order in which they run. One of them is the list of layers.
"""

from typing import TYPE_CHECKING

from torch import nn

from ..pipeline.stages import Stages
from ..policies.layer_stages import cut_chain
from ..policies.machinery.chains import chain_of
from ..policies.machinery.families import CutOptions, no_cut_error, register_stages
from ..policies.machinery.plans import planned_order

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def cut_by_plan(model: "PreTrainedModel", options: CutOptions) -> Stages:
    order = planned_order(model)
    lists = [name for name in order if isinstance(model.get_submodule(name), nn.ModuleList)]
    if len(lists) != 1:
        raise no_cut_error(model)
    place = order.index(lists[0])
    layers = [f"{lists[0]}.{number}" for number, _ in model.get_submodule(lists[0]).named_children()]
    # What lies outside the base model, such as `lm_head` or a classifier's `score`, comes last.
    heads = [name for name, _ in model.named_children()] if "." in lists[0] else []
    return cut_chain(model, chain_of(model, order[:place], layers, order[place + 1 :] + heads), options)


register_stages(["PreTrainedModel"], cut_by_plan)
