"""The work in each stage of a GPT-NeoX, in training and in decoding."""

from typing import TYPE_CHECKING

from ..decoder.config import Config
from ..sharding.layout import even_sizes
from .work import Rank, Work, embedding, head_and_loss, tie

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def neox_training(config: "PreTrainedConfig", rank: Rank, pp: int, rows: int, length: int) -> list[Work]:
    """As `split_stages(..., gather_logits=False)` runs it, with fused attention and no dropout."""
    width = config.hidden_size
    tokens = rows * length
    layer = _layer_matmuls(config, rank, tokens)
    layer += Work(flops=2 * tokens * length * _attention_features(config, rank))  # two matmuls, half masked
    layer += 4 * rank.all_reduce(tokens * width)  # attention and the MLP, forward and backward
    layer += rank.keep(tokens * _saved_per_token(config, rank))

    stages = [count * layer for count in even_sizes(config.num_hidden_layers, pp)]
    for stage in range(pp - 1):
        stages[stage] += rank.send(tokens * width)
    table = embedding(rank, config.vocab_size, width, tokens)
    final_norm = Work(weights=2 * width) + rank.keep(2 * tokens * width)
    stages[0] += table
    stages[-1] += final_norm + head_and_loss(rank, config.vocab_size, width, tokens)
    if config.tie_word_embeddings:
        tie(stages, [0, pp - 1], table.weights)
    return stages


def neox_decoding(config: "PreTrainedConfig", rank: Rank, pp: int, rows: int, length: int) -> list[Work]:
    """As `Decoder` runs it: one new token for each row, with `length` tokens in the cache."""
    width = config.hidden_size
    cache = 2 * rows * length * _attention_features(config, rank)  # keys and values
    all_reduces = 1 if config.use_parallel_residual else 2
    layer = _layer_matmuls(config, rank, rows)
    layer += Work(flops=2 * cache, read=cache * rank.itemsize)  # attention multiplies by all of the cache
    layer += rank.keep(cache)
    layer += all_reduces * rank.all_reduce(rows * width)

    stages = [len(layers) * layer for layers in _decoder_stages(config, pp)]
    for stage in range(pp - 1):
        stages[stage] += rank.send(rows * width)
    own_vocabulary = rank.block(config.vocab_size)
    final_norm = Work(weights=2 * width)
    head = rank.matmul(rows, own_vocabulary * width)
    gather_logits = Work(gathered=rows * own_vocabulary * rank.itemsize)
    stages[0] += embedding(rank, config.vocab_size, width, rows)
    stages[-1] += final_norm + head + gather_logits
    return stages


def _layer_matmuls(config: "PreTrainedConfig", rank: Rank, tokens: int) -> Work:
    """A layer's weights, and the work of multiplying `tokens` tokens by them."""
    width = config.hidden_size
    attention = _attention_features(config, rank)
    mlp = rank.block(config.intermediate_size)
    matrices = 4 * width * attention + 2 * width * mlp  # q, k, v and out; up and down
    norms = 4 * width
    biases = mlp + width
    if config.attention_bias:
        biases += 3 * attention + width
    return rank.matmul(tokens, matrices) + Work(weights=norms + biases)


def _saved_per_token(config: "PreTrainedConfig", rank: Rank) -> int:
    """How many numbers a layer saves for its backward pass."""
    # Each norm's input and output are whole. With a parallel residual, the two norms have the same input.
    norm_tensors = 3 if config.use_parallel_residual else 4
    norms = norm_tensors * config.hidden_size
    attention = 6 * _attention_features(config, rank)  # q, k and v; q and k after the rotation; the output
    mlp = 2 * rank.block(config.intermediate_size)  # the activation's input and output
    return norms + attention + mlp


def _attention_features(config: "PreTrainedConfig", rank: Rank) -> int:
    """The features of this rank's heads."""
    head_size = config.hidden_size // config.num_attention_heads
    return rank.block(config.num_attention_heads) * head_size


def _decoder_stages(config: "PreTrainedConfig", pp: int) -> list[range]:
    """The layers that `Decoder` gives each stage. That depends on the width, and not on how heads divide it."""
    sizes = Config(
        layers=config.num_hidden_layers,
        heads=1,
        head_size=config.hidden_size,
        inner=config.intermediate_size,
        vocabulary=config.vocab_size,
        rotary=0,
    )
    return sizes.stages(pp)
