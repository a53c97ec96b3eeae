"""One table per model family."""

from typing import Any

from ..policies.policy import Policy, register_policy
from ..policies.rules import Attention, Column, Dropout, Features, Row, Vocab

HEAD = {"lm_head": Column(gather_output=True)}

# GPT-NeoX stores q, k and v head by head, so a cut between heads keeps each head's three together.
GPT_NEOX = Policy({
    "*embed_in": Vocab(),
    "*.attention": Attention(dropout="attention_dropout"),
    "*.attention.query_key_value": Column(heads="num_attention_heads"),
    "*.attention.dense": Row(heads="num_attention_heads"),
    "*.mlp.dense_h_to_4h": Column(),
    "*.mlp.dense_4h_to_h": Row(),
    "*_dropout": Dropout(),
})  # fmt: skip

# GPT-2 stacks all of q, then k, then v, and cuts them apart again every `split_size` features.
GPT2 = Policy({
    "*wte": Vocab(),
    "*.attn": Attention(dropout="attn_dropout.p", heads="n_head", shrink=("split_size", "num_heads")),
    "*.attn.c_attn": Column(heads="n_head", parts=3),
    "*.attn.c_proj": Row(heads="n_head"),
    "*.mlp.c_fc": Column(),
    "*.mlp.c_proj": Row(),
    "*drop": Dropout(),
    "*dropout": Dropout(),
    "*.attn_dropout": Dropout(split=True),
})  # fmt: skip

# Several query heads share one key-value head, so the unit that must stay whole is that group.
LLAMA = Policy({
    "*embed_tokens": Vocab(),
    "*.self_attn": Attention(dropout="attention_dropout"),
    "*.self_attn.[qkv]_proj": Column(heads="num_key_value_heads"),
    "*.self_attn.o_proj": Row(heads="num_key_value_heads"),
    "*.mlp.gate_proj": Column(),
    "*.mlp.up_proj": Column(),
    "*.mlp.down_proj": Row(),
})  # fmt: skip

# `n_heads` sizes the zero bias of cross-attention. Both inputs of a gated feed-forward are columns.
T5 = Policy({
    "shared": Vocab(idle=True),
    "*.embed_tokens": Vocab(),
    "*Attention": Attention(dropout="dropout", heads="num_heads", shrink=("n_heads", "inner_dim")),
    "*Attention.[qkv]": Column(heads="num_heads"),
    "*Attention.o": Row(heads="num_heads"),
    "*.relative_attention_bias": Features(heads="num_heads"),
    "*.DenseReluDense.wi*": Column(),
    "*.DenseReluDense.wo": Row(),
    "*.dropout": Dropout(),
    "*.DenseReluDense.dropout": Dropout(split=True),
})  # fmt: skip

_FAMILIES: Any = [
    (GPT_NEOX, "GPTNeoXForCausalLM", "GPTNeoXModel"),
    (GPT2, "GPT2LMHeadModel", "GPT2Model"),
    (LLAMA, "LlamaForCausalLM", "LlamaModel"),
    (T5, "T5ForConditionalGeneration", "T5Model", "T5EncoderModel"),
]
for _policy, _with_head, *_bare in _FAMILIES:
    register_policy(_with_head, _policy | HEAD)
    for _name in _bare:
        register_policy(_name, _policy)
