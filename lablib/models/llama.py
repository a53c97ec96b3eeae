"""Llama: the policy that splits it over "tp". Its stages come from its config, by pp_plan.py."""

from ..policies.policy import Policy, register_policy
from ..policies.rules import Attention, Column, Row, Vocab

LLAMA = Policy({
    "*embed_tokens": Vocab(),
    "*.self_attn": Attention(dropout="attention_dropout"),
    # Several query heads share one key-value head, so the unit that must stay whole is that group.
    "*.self_attn.[qkv]_proj": Column(heads="num_key_value_heads"),
    "*.self_attn.o_proj": Row(heads="num_key_value_heads"),
    # The gate and the up projection are multiplied feature by feature, so they are split alike.
    "*.mlp.gate_proj": Column(),
    "*.mlp.up_proj": Column(),
    "*.mlp.down_proj": Row(),
})  # fmt: skip

register_policy("LlamaForCausalLM", LLAMA | {"lm_head": Column(gather_output=True)})
register_policy("LlamaModel", LLAMA)
