"""How `split_stages` cuts T5: into `T5Stage`s, behind the interface that a `Pipeline` calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

from torch import Tensor, nn

from ..comm import Mesh
from ..pipeline.stages import Stages
from ..policies.balance import balanced_sizes, cost_of
from ..policies.machinery.chains import Sizes
from ..policies.machinery.cuts import StagesOfOneModel, drop_all_but, tied_across_ranks
from ..policies.machinery.families import CutOptions
from ..policies.parallelize import split_layers
from .machinery.t5_checks import check_t5, checked_sizes, count_blocks
from .t5_stage import T5Stage

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class StageFlags(TypedDict, total=False):
    """The arguments by which one `T5Stage` differs from a stage that holds the whole model."""

    add_encoder: bool
    add_decoder: bool
    pre_process: bool
    post_process: bool
    encoder_layers: range
    decoder_layers: range


def cut_t5(model: "PreTrainedModel", options: CutOptions) -> Stages:
    """Split the model over "tp", make all of its stages, and keep those of this rank."""
    count = len(options.placement)
    sizes = sizes_by_cost(model, count) if options.balance == "cost" and count > 1 else options.sizes
    plan = _plan_stages(model, count, sizes)
    check_t5(model)
    # A T5Stage decides for itself whether to gather the logits, so the model's head is left as its policy has it.
    split_layers(
        model, options.mesh, options.policy, gather_logits=True, sequence_parallel=options.sequence_parallel
    )
    stages = [T5Stage(model, **flags, parallel_output=not options.gather_logits) for flags in plan]
    return _T5Stages(model, stages, options.placement, options.mesh)


def _plan_stages(model: nn.Module, stages: int, sizes: Sizes | None) -> list[StageFlags]:
    """The flags of each stage: first the encoder's stages, then the decoder's."""
    if stages == 1 and sizes is None:
        return [StageFlags()]
    encoder_blocks = count_blocks(model, "encoder")
    decoder_blocks = count_blocks(model, "decoder")
    if sizes is None:
        sizes = place_t5_layers(encoder_blocks, decoder_blocks, stages)
    encoder_sizes, decoder_sizes = checked_sizes(sizes, (encoder_blocks, decoder_blocks), stages)
    return _plan_side("encoder", encoder_sizes) + _plan_side("decoder", decoder_sizes)


def sizes_by_cost(model: nn.Module, stages: int) -> Sizes:
    """Each side keeps its usual number of stages, since we cannot know how long its sequences will be."""
    usual = place_t5_layers(count_blocks(model, "encoder"), count_blocks(model, "decoder"), stages)
    encoder_sizes, decoder_sizes = usual
    if not hasattr(model, "lm_head"):
        return usual
    costs = [cost_of([block], None) for block in model.get_submodule("decoder.block").children()]
    head = cost_of([model.get_submodule("lm_head")], None)
    # A T5Stage needs a block, so the head counts as a part of the last one.
    costs[-1] += head
    return encoder_sizes, balanced_sizes(costs, len(decoder_sizes), before=0, after=0)


def _plan_side(side: str, sizes: Sequence[int]) -> list[StageFlags]:
    plan = []
    start = 0
    for position, size in enumerate(sizes):
        blocks = range(start, start + size)
        if side == "encoder":
            flags = StageFlags(add_decoder=False, encoder_layers=blocks)
        else:
            flags = StageFlags(add_encoder=False, decoder_layers=blocks)
        flags["pre_process"] = position == 0
        flags["post_process"] = position == len(sizes) - 1
        plan.append(flags)
        start += size
    return plan


class _T5Stages(StagesOfOneModel):
    """This rank's `T5Stage`s. A `Pipeline` passes tensors as arguments, where they expect `set_input_tensor`."""

    def __init__(self, model: nn.Module, stages: list[T5Stage], placement: Sequence[int], mesh: Mesh) -> None:
        me = mesh["pp"].index
        mine = {number: stage for number, stage in enumerate(stages) if placement[number] == me}
        # Several stages may hold the embedding, which may also be the head, and each side's table of position biases.
        tied = tied_across_ranks(model, [stage.parameters() for stage in stages], placement, me)

        needed = []
        for stage in mine.values():
            needed += stage.paths
        drop_all_but(model, needed)

        super().__init__(dict.fromkeys(mine, model), mesh, tied=tied)
        self.t5_stages = mine
        self._last = len(stages) - 1

    def forward(self, stage: int, *inputs: Tensor, **shared: object) -> Tensor | tuple[Tensor, Tensor | None]:
        t5_stage = self.t5_stages[stage]
        try:
            if stage == 0:
                output = t5_stage(inputs[0], **shared)  # the encoder's ids
            else:
                t5_stage.set_input_tensor(inputs)
                output = t5_stage(None, **shared)
            encoder_output = t5_stage.encoder_hidden_state
        finally:
            t5_stage.set_input_tensor(None)  # or the stage would keep this microbatch's tensors alive

        if t5_stage.add_decoder and not t5_stage.post_process:
            # The next decoder stage needs the encoder's output too. Going back, each adds to its gradient.
            return output, encoder_output
        if stage == self._last and t5_stage.lm_head is None:
            return output.transpose(
                0, 1
            )  # the model's result is [batch, sequence, hidden], as in transformers
        return output


def place_t5_layers(encoder: int, decoder: int, stages: int) -> tuple[list[int], list[int]]:
    """Given each side's number of blocks, return how many go in each encoder stage and in each decoder stage.

    With two stages or more, none mixes the sides, and both sides get about the same number of blocks per stage.
    """
    if encoder < 1 or not 1 <= stages <= encoder + decoder:
        raise ValueError(f"{encoder} + {decoder} blocks cannot make {stages} stages")
    if decoder == 0:
        return _spread(encoder, stages), []
    if stages == 1:
        return [encoder], [decoder]

    imbalance = {}  # for each number of stages that the encoder could have
    for encoder_stages in range(1, stages):
        decoder_stages = stages - encoder_stages
        if encoder_stages <= encoder and decoder_stages <= decoder:  # no stage is left empty
            imbalance[encoder_stages] = abs(encoder / encoder_stages - decoder / decoder_stages)
    best = min(imbalance, key=lambda encoder_stages: imbalance[encoder_stages])
    return _spread(encoder, best), _spread(decoder, stages - best)


def _spread(blocks: int, stages: int) -> list[int]:
    """Blocks that are left over go to the middle stages, since the outer ones also hold an embedding or a head."""
    each, left_over = divmod(blocks, stages)
    counts = [each] * stages
    start = stages // 2 - left_over // 2
    for stage in range(start, start + left_over):
        counts[stage] += 1
    return counts
