"""GPT-2: the policy that splits it over "tp", and how it is cut into stages."""

from torch import nn

from ..pipeline.stages import Stages
from ..policies.layer_stages import cut_chain
from ..policies.machinery.chains import chain_around
from ..policies.machinery.families import CutOptions, register_stages
from ..policies.policy import Policy, register_policy
from ..policies.rules import Attention, Column, Dropout, Row, Vocab

GPT2 = Policy({
    "*wte": Vocab(),
    # Attention cuts its fused output into q, k and v every `split_size` features, so that number must shrink.
    "*.attn": Attention(dropout="attn_dropout.p", heads="n_head", shrink=("split_size", "num_heads")),
    "*.attn.c_attn": Column(heads="n_head", parts=3),  # all of q, then k, then v: each is split by itself
    "*.attn.c_proj": Row(heads="n_head"),
    "*.mlp.c_fc": Column(),
    "*.mlp.c_proj": Row(),
    "*drop": Dropout(),
    "*dropout": Dropout(),
    "*.attn_dropout": Dropout(split=True),             # it sees only this rank's heads. The later pattern wins
})  # fmt: skip


def cut_gpt2(model: nn.Module, options: CutOptions) -> Stages:
    """The first stage also gets the two embeddings, and the last the final norm and any head."""
    layers = "transformer.h" if hasattr(model, "transformer") else "h"
    return cut_chain(model, chain_around(model, layers), options)


register_policy("GPT2LMHeadModel", GPT2 | {"lm_head": Column(gather_output=True)})
register_policy("GPT2Model", GPT2)
register_policy("GPT2ForSequenceClassification", GPT2)
register_stages(["GPT2LMHeadModel", "GPT2Model", "GPT2ForSequenceClassification"], cut_gpt2)
