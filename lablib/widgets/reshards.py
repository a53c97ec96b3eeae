"""A reshard plan, one step at a time: which block goes from which rank to which."""

import itertools

import ipywidgets as w

from ..sharding.cost import get_comm_cost
from ..sharding.layout import Layout
from ..sharding.reshard import ReshardPlan
from ..sharding.steps import COLLECTIVES
from .blocks import Block, TensorBox, blocks_of, check_drawable, paint_rank
from .explorer import Explorer
from .lettering import Font
from .style import BLANK, LINE, MUTED, WIDTH, Canvas, Picture, format_bytes, format_seconds, rank_color

_MAX_RANKS = 16


def _shared(layout: Layout, rank: int, after: Layout, receiver: int) -> list[Block]:
    """What `rank` holds now of what `receiver` will hold."""
    pairs = itertools.product(blocks_of(layout, rank), blocks_of(after, receiver))
    overlaps = [
        tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(*pair)) for pair in pairs
    ]
    return [block for block in overlaps if all(block)]


def _terms(ranks: list[int], room: float) -> str:
    terms = "+".join(map(str, ranks))
    return terms if len(ranks) < 3 or Font(7).width(terms) < room - 4 else f"{ranks[0]}…{ranks[-1]}"


def draw_step(plan: ReshardPlan, number: int) -> Picture:
    """Step `number`, counted from 1."""
    step = plan.steps[number - 1]
    before = plan.layouts[number - 1]
    after = plan.layouts[number]
    mesh = before.mesh
    op = step.pattern.forward
    sends = op in COLLECTIVES
    summed = op in ("all_reduce", "reduce_scatter")
    route = "  →  ".join(
        f"[{x.spec}" if i == number - 1 else f"{x.spec}]" if i == number else str(x.spec)
        for i, x in enumerate(plan.layouts)
    )
    cost = get_comm_cost(before, step, model=plan.model)["forward"]
    price = (
        f"{format_seconds(cost)} forward, modelled"
        if plan.model == "physical"
        else f"cost {cost:,.1f} forward"
    )
    passed = format_bytes(max(map(before.nbytes, range(mesh.size))))
    canvas = Canvas(400)
    caption = f"step {number} of {len(plan.steps)}: {step}"
    canvas.title(
        caption,
        f"{route}      " + (f"each rank passes up to {passed}; {price}" if sends else "nothing is sent"),
    )

    width = min((WIDTH - 90) / mesh.size, 170)
    left = 80 + (WIDTH - 90 - width * mesh.size) / 2
    fan = min(5, width / 2 / mesh.size)  # pixels between arrowheads, which must stay over their rank
    tops, bottoms = (
        [TensorBox(before.shape, left + r * width + 6, y, width - 12, 90) for r in range(mesh.size)]
        for y in (86, 262)
    )
    canvas.text(16, 131, f"before\n{before.spec}", ha="left", room=66)
    canvas.text(16, 307, f"after\n{after.spec}", ha="left", room=66)
    for rank, (top, bottom) in enumerate(zip(tops, bottoms)):
        middle = left + (rank + 0.5) * width
        canvas.chip(middle, 72, rank)
        paint_rank(canvas, top, before, rank)
        sources = {
            peer: _shared(before, peer, after, rank)
            for peer in (mesh[step.axes].ranks_of(rank) if sends else [rank])
        }
        if summed or op == "zero":
            paint_rank(canvas, bottom, after, rank)
        else:
            bottom.paint(canvas, None, BLANK, LINE)
            origin = {block: peer for peer, blocks in sources.items() for block in blocks}
            for block in bottom.back_to_front(origin):
                bottom.paint(canvas, block, rank_color(origin[block]), hatch=bool(after.spec.partial))
            bottom.rule(canvas)
        for peer in (peer for peer, blocks in sources.items() if blocks and peer != rank):
            start = left + (peer + 0.5) * width
            canvas.arrow(
                (start + (rank - peer) * fan * 0.4, 182),
                (middle + (peer - rank) * fan, 256),
                rank_color(peer),
            )
        if summed:
            canvas.text(middle, 362, _terms(list(sources), width), 8, MUTED, room=width - 4)
    note = (
        "under each block: the ranks whose terms it adds up"
        if summed
        else "after: each piece has the colour of the rank that it came from"
    )
    canvas.text(WIDTH / 2, 384, note, color=MUTED)
    return canvas.picture(f"{caption}; {before.spec} becomes {after.spec}")


def draw_plan(plan: ReshardPlan) -> Picture:
    return reshard_player(plan).picture


def reshard_player(plan: ReshardPlan) -> Explorer:
    """Step through a plan, and watch the blocks move between ranks."""
    check_drawable(plan.source.mesh, plan.source.shape, _MAX_RANKS)
    if not plan.steps:
        raise ValueError(f"this plan has no steps to play: the tensor is {plan.source.spec} already")
    slider = w.IntSlider(1, 1, len(plan.steps), description="step")
    play = w.Play(1, min=1, max=len(plan.steps), interval=1500)
    w.link((play, "value"), (slider, "value"))
    return Explorer(lambda step: draw_step(plan, step), play, step=slider)
