"""Count what one rank holds, computes and sends in each stage of a pipeline, for one microbatch."""

from dataclasses import dataclass
from typing import Any

from ..decoder.config import Config
from ..models.t5_stage import place_t5_layers
from ..sharding.layout import deal


@dataclass(frozen=True, kw_only=True)
class Work:
    """The counts for a part of a model. Parts add up."""

    weights: int = 0  # how many it holds
    tied: int = 0  # how many of those another stage holds too
    flops: int = 0  # going forward. Going back takes twice as many
    read: int = 0  # bytes that it reads going forward
    kept: int = 0  # bytes that outlive the pass: saved activations, or the KV cache
    calls: int = 0  # all-reduces over "tp", in both directions
    reduced: int = 0  # their bytes
    gathered: int = 0  # bytes passed to an all-gather over "tp"
    output: int = 0  # bytes for the next stage

    def __add__(self, other: "Work") -> "Work":
        return Work(**{name: count + getattr(other, name) for name, count in vars(self).items()})

    def __rmul__(self, times: int) -> "Work":
        return Work(**{name: times * count for name, count in vars(self).items()})


@dataclass(frozen=True)
class Shard:
    """Position `index` of `tp`, with numbers of `itemsize` bytes. No position holds more than the first."""

    tp: int
    itemsize: int
    index: int = 0

    def share(self, n: int) -> int:
        return n // self.tp + (self.index < n % self.tp)

    def matmul(self, tokens: int, weights: int) -> Work:
        return Work(weights=weights, flops=2 * tokens * weights, read=weights * self.itemsize)

    def keep(self, numbers: int) -> Work:
        return Work(kept=numbers * self.itemsize)

    def all_reduce(self, numbers: int) -> Work:
        return Work(calls=1, reduced=numbers * self.itemsize)

    def send(self, numbers: int) -> Work:
        return Work(output=numbers * self.itemsize)


def _ends(on: Shard, config: Any, tokens: int) -> tuple[Work, Work]:
    """The embedding, and the head with its loss, which works in float32 at least."""
    h, words, wide = config.hidden_size, on.share(config.vocab_size), max(on.itemsize, 4)
    loss = Work(kept=tokens * words * wide, calls=2, reduced=3 * tokens * wide)
    embedding = Work(weights=words * h) + on.all_reduce(tokens * h)
    return embedding, on.matmul(tokens, words * h) + on.all_reduce(tokens * h) + loss


def _tie(stages: list[Work], holders: list[int], table: int) -> None:
    """A table that several parts use is held once in each of their stages."""
    for stage in set(holders):
        repeats = holders.count(stage) - 1
        stages[stage] += Work(weights=-repeats * table, tied=table * (len(set(holders)) > 1))


def _neox_layer(on: Shard, config: Any, tokens: int) -> tuple[Work, int, int]:
    """A layer's weights and matmuls, and our features in its attention and in its MLP."""
    h, mlp = config.hidden_size, on.share(config.intermediate_size)
    heads = on.share(config.num_attention_heads) * (h // config.num_attention_heads)
    small = (3 * heads + h) * config.attention_bias + mlp + h + 4 * h  # biases and norms
    return on.matmul(tokens, 4 * h * heads + 2 * h * mlp) + Work(weights=small), heads, mlp


def neox_training(config: Any, on: Shard, pp: int, rows: int, length: int) -> list[Work]:
    """As `split_stages(..., gather_logits=False)` runs it, with fused attention and no dropout."""
    h, tokens = config.hidden_size, rows * length
    layer, heads, mlp = _neox_layer(on, config, tokens)
    layer += Work(flops=2 * tokens * length * heads)  # two matmuls, half of each masked
    layer += 4 * on.all_reduce(tokens * h)
    # Whole: each norm's input (one tensor if the residual is parallel) and output. Split: q, k and v, then q and
    # k again after the rotation, attention's output, and the activation's input and output.
    layer += on.keep(tokens * ((3 if config.use_parallel_residual else 4) * h + 6 * heads + 2 * mlp))

    stages = [count * layer for count in deal(config.num_hidden_layers, pp)]
    stages[:-1] = [stage + on.send(tokens * h) for stage in stages[:-1]]
    embedding, head = _ends(on, config, tokens)
    stages[0] += embedding
    stages[-1] += Work(weights=2 * h) + on.keep(2 * tokens * h) + head
    if config.tie_word_embeddings:
        _tie(stages, [0, pp - 1], embedding.weights)
    return stages


def neox_decoding(config: Any, on: Shard, pp: int, rows: int, length: int) -> list[Work]:
    """As `Decoder` runs it: one new token for each row, with `length` tokens in the cache."""
    h, words = config.hidden_size, on.share(config.vocab_size)
    layer, heads, _ = _neox_layer(on, config, rows)
    cache = 2 * rows * length * heads
    layer += Work(flops=2 * cache, read=cache * on.itemsize) + on.keep(cache)
    layer += (1 if config.use_parallel_residual else 2) * on.all_reduce(rows * h)

    sizes = {
        "layers": config.num_hidden_layers,
        "inner": config.intermediate_size,
        "vocabulary": config.vocab_size,
    }
    stages = [len(own) * layer for own in Config(**sizes, heads=1, head_size=h, rotary=0).stages(pp)]
    stages[:-1] = [stage + on.send(rows * h) for stage in stages[:-1]]
    stages[0] += Work(weights=words * h) + on.all_reduce(rows * h)
    stages[-1] += on.matmul(rows, words * h) + Work(weights=2 * h, gathered=rows * words * on.itemsize)
    return stages


def t5_training(config: Any, on: Shard, pp: int, rows: int, source: int, target: int) -> list[Work]:
    """As `split_stages(..., gather_logits=False)` runs it, with no dropout."""
    h, heads, mlp = config.d_model, on.share(config.num_heads), on.share(config.d_ff)
    inner, gated = heads * config.d_kv, config.is_gated_act

    def norm(length: int) -> Work:
        return Work(weights=h) + on.keep(3 * rows * length * h)

    def attention(queries: int, keys: int) -> Work:
        """q and o work on the queries, k and v on the keys, and each of the four has an all-reduce of its own."""
        work = norm(queries) + Work(flops=4 * rows * queries * keys * inner)
        for tokens in rows * queries, rows * keys:
            work += 2 * (on.matmul(tokens, h * inner) + on.keep(tokens * inner) + on.all_reduce(tokens * h))
        return work + on.keep(rows * heads * queries * keys)  # with a position bias, a number for every pair

    def feed_forward(length: int) -> Work:
        tokens = rows * length
        steps = {"relu": 1, "gelu_new": 5}.get(config.dense_act_fn, 2) + 2 * gated  # gelu_new is not fused
        matrix = on.matmul(tokens, h * mlp) + on.all_reduce(tokens * h)
        return norm(length) + (2 + gated) * matrix + on.keep(steps * tokens * mlp)

    def side(block: Work, counts: list[int], length: int) -> list[Work]:
        stages = [n * block + Work(weights=config.relative_attention_num_buckets * heads) for n in counts]
        stages[:-1] = [stage + on.send(rows * length * h) for stage in stages[:-1]]
        stages[0] += _ends(on, config, rows * length)[0]
        stages[-1] += norm(length)
        return stages

    counts = place_t5_layers(config.num_layers, config.num_decoder_layers, pp)
    encoder = side(attention(source, source) + feed_forward(source), counts[0], source)
    decoder = side(
        attention(target, target) + attention(target, source) + feed_forward(target), counts[1], target
    )
    embedding, head = _ends(on, config, rows * target)
    decoder[-1] += head
    if pp == 1:
        stages = [encoder[0] + decoder[0]]
    else:  # the encoder's output goes through all the decoder's stages
        stages = encoder + decoder
        for i in range(len(encoder) - 1, pp - 1):
            stages[i] += on.send(rows * source * h)
    # Checkpoints that scale the decoder's output are the ones whose head is the embedding.
    _tie(stages, [0, pp - len(decoder)] + [pp - 1] * config.scale_decoder_outputs, embedding.weights)
    return stages
