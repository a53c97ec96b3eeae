"""T5: the policy that splits it over "tp". Its stages are in t5_stage.py and t5_pipeline.py."""

from ..policies.machinery.families import register_keywords, register_stages
from ..policies.policy import Policy, register_policy
from ..policies.rules import Attention, Column, Dropout, Features, Row, Vocab
from .machinery.t5_keywords import t5_keywords
from .t5_pipeline import cut_t5

# Each pattern matches module names, and where two match the same module the later one wins.
T5 = Policy({
    # The embeddings are split by vocabulary: a rank looks up the ids that it has, and an all-reduce adds the results.
    "shared": Vocab(idle=True),                     # never called: it only owns the weight that both sides use
    "*.embed_tokens": Vocab(),                      # the encoder's and the decoder's

    # Attention is split by heads, since no head needs another. "*Attention" matches self- and cross-attention.
    "*Attention": Attention(
        dropout="dropout",                          # a rate, not a module: each rank draws a mask for its own heads
        heads="num_heads",                          # the name of the number of heads in the model's config
        shrink=("n_heads", "inner_dim"),            # T5's forward reads these, so they must count this rank's heads
    ),
    "*Attention.[qkv]": Column(heads="num_heads"),  # each rank makes the queries, keys and values of whole heads
    "*Attention.o": Row(heads="num_heads"),         # its input is split by heads already; it all-reduces its result
    "*.relative_attention_bias": Features(heads="num_heads"),  # the table of position biases has a column per head

    # The feed-forward is split by its hidden features, since the activation works on each alone.
    "*.DenseReluDense.wi*": Column(),               # wi; or wi_0 and wi_1 if it is gated, which must be split alike
    "*.DenseReluDense.wo": Row(),                   # its input is split already; it all-reduces its result

    # Dropout must keep copies equal, and must not repeat one mask across the blocks of a split tensor.
    "*.dropout": Dropout(),                         # every rank has the whole input, so all draw the same mask
    "*.DenseReluDense.dropout": Dropout(split=True),  # between wi and wo the input is split, so each draws its own
})  # fmt: skip

# The head is split by vocabulary, as the embedding is, because the two may be one tied weight. Its logits are gathered.
T5_WITH_HEAD = T5 | {"lm_head": Column(gather_output=True)}

register_policy("T5ForConditionalGeneration", T5_WITH_HEAD)
register_policy("T5Model", T5)
register_policy("T5EncoderModel", T5)
register_stages(["T5ForConditionalGeneration", "T5Model", "T5EncoderModel"], cut_t5)
register_keywords("t5", t5_keywords)
