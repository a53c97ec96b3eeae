"""Llama: the policy that splits it over "tp". Its stages come from its config, by pp_plan.py."""

from ..policies.policy import Policy, register_policy
from ..policies.rules import Column, GroupedAttention, KeyValueHeads, QueryHeads, Row, Vocab

LLAMA = Policy({
    "*embed_tokens": Vocab(),
    "*.self_attn": GroupedAttention(dropout="attention_dropout"),
    # Several query heads share one key-value head, so a rank must hold the one that its queries need.
    "*.self_attn.q_proj": Column(heads=QueryHeads()),
    "*.self_attn.[kv]_proj": Column(heads=KeyValueHeads()),
    "*.self_attn.o_proj": Row(heads=QueryHeads()),
    # The gate and the up projection are multiplied feature by feature, so they are split alike.
    "*.mlp.gate_proj": Column(),
    "*.mlp.up_proj": Column(),
    "*.mlp.down_proj": Row(),
})  # fmt: skip

register_policy("LlamaForCausalLM", LLAMA | {"lm_head": Column(gather_output=True)})
register_policy("LlamaModel", LLAMA)
