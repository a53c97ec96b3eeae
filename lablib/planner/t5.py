"""The work in each stage of a T5, in training."""

from typing import TYPE_CHECKING

from ..models.t5_pipeline import place_t5_layers
from .work import Rank, Work, embedding, head_and_loss, tie

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# How many tensors an activation function saves for the backward pass. Most save 2, but gelu_new is not fused.
_SAVED_BY_ACTIVATION = {"relu": 1, "gelu_new": 5}


def t5_training(
    config: "PreTrainedConfig", rank: Rank, pp: int, rows: int, source: int, target: int
) -> list[Work]:
    """As `split_stages(..., gather_logits=False)` runs it, with no dropout. `source` and `target` are lengths."""
    parts = _Parts(config, rank, rows)
    encoder_block = parts.attention(source, source) + parts.feed_forward(source)
    decoder_block = (
        parts.attention(target, target) + parts.attention(target, source) + parts.feed_forward(target)
    )

    encoder_counts, decoder_counts = place_t5_layers(config.num_layers, config.num_decoder_layers, pp)
    encoder = parts.stack(encoder_block, encoder_counts, source)
    decoder = parts.stack(decoder_block, decoder_counts, target)
    decoder[-1] += head_and_loss(rank, config.vocab_size, config.d_model, rows * target)
    if pp == 1:
        stages = [encoder[0] + decoder[0]]
    else:
        stages = encoder + decoder
        for stage in range(
            len(encoder) - 1, pp - 1
        ):  # the encoder's output goes through all the decoder's stages
            stages[stage] += rank.send(rows * source * config.d_model)

    first_decoder_stage = pp - len(decoder)
    embedding_users = [0, first_decoder_stage]
    if config.scale_decoder_outputs:  # checkpoints that do so are the ones whose head is the embedding
        embedding_users.append(pp - 1)
    tie(stages, embedding_users, rank.block(config.vocab_size) * config.d_model)
    return stages


class _Parts:
    """The work of each part of a T5, for a microbatch of `rows` rows."""

    def __init__(self, config: "PreTrainedConfig", rank: Rank, rows: int) -> None:
        self.config = config
        self.rank = rank
        self.rows = rows
        self.width: int = config.d_model
        self.heads = rank.block(config.num_heads)

    def norm(self, length: int) -> Work:
        return Work(weights=self.width) + self.rank.keep(3 * self.rows * length * self.width)

    def attention(self, queries: int, keys: int) -> Work:
        """`queries` and `keys` are lengths. They differ in cross-attention."""
        features = self.heads * self.config.d_kv
        pairs = self.rows * queries * keys
        work = self.norm(queries)
        work += 2 * self.projection(queries, features)  # q and o
        work += 2 * self.projection(keys, features)  # k and v
        work += Work(flops=4 * pairs * features)  # the scores, and the weighted sum of the values
        work += self.rank.keep(pairs * self.heads)  # with a position bias, every pair's score is saved
        return work

    def projection(self, length: int, features: int) -> Work:
        """One of attention's four matrices. Each has an all-reduce of its own, forward or backward."""
        tokens = self.rows * length
        work = self.rank.matmul(tokens, self.width * features)
        work += self.rank.keep(tokens * features)
        work += self.rank.all_reduce(tokens * self.width)
        return work

    def feed_forward(self, length: int) -> Work:
        tokens = self.rows * length
        features = self.rank.block(self.config.d_ff)
        matrices = 2
        saved = _SAVED_BY_ACTIVATION.get(self.config.dense_act_fn, 2)
        if self.config.is_gated_act:  # one more matrix, and the two factors of the gate's product
            matrices += 1
            saved += 2
        matrix = self.rank.matmul(tokens, self.width * features) + self.rank.all_reduce(tokens * self.width)
        return self.norm(length) + matrices * matrix + self.rank.keep(saved * tokens * features)

    def stack(self, block: Work, counts: list[int], length: int) -> list[Work]:
        """The stages of the encoder or of the decoder. `counts` has the number of blocks in each."""
        tokens = self.rows * length
        position_bias = Work(weights=self.config.relative_attention_num_buckets * self.heads)
        stages = [count * block + position_bias for count in counts]
        for stage in range(len(stages) - 1):
            stages[stage] += self.rank.send(tokens * self.width)
        stages[0] += embedding(self.rank, self.config.vocab_size, self.width, tokens)
        stages[-1] += self.norm(length)
        return stages
