"""A parallel layer's forward and backward pass: each tensor's layout, and each message."""

import ipywidgets as w

from ..sharding.steps import COLLECTIVES, CommPattern
from .explorer import Explorer
from .style import BLANK, INK, LINE, MUTED, WIDTH, Canvas, Picture, rank_color

_COPY = CommPattern.IDENTITY_FWD_ALLREDUCE_BWD
_SUM = CommPattern.ALLREDUCE_FWD_IDENTITY_BWD
Stop = tuple[str, str]  # a tensor's name and spec

# A tensor, then what happens to it, then the next tensor. A local operation is (name, the spec of its weight).
PASSES: dict[str, list[Stop | CommPattern]] = {
    "column": [("x", "RR"), _COPY, ("x", "RR"), ("· A", "RS0"), ("y", "RS0")],
    "column, gathered": [
        ("x", "RR"), _COPY, ("x", "RR"), ("· A", "RS0"), ("y", "RS0"), CommPattern.GATHER_FWD_SPLIT_BWD, ("y", "RR"),
    ],
    "row": [("x", "RS0"), ("· B", "S0R"), ("y", "RR+P0"), _SUM, ("y", "RR")],
    "row, whole input": [
        ("x", "RR"), CommPattern.SPLIT_FWD_GATHER_BWD, ("x", "RS0"), ("· B", "S0R"), ("y", "RR+P0"), _SUM, ("y", "RR"),
    ],
    "column, then row": [
        ("x", "RR"), _COPY, ("x", "RR"), ("· A, act", "RS0"), ("h", "RS0"),
        ("· B", "S0R"), ("y", "RR+P0"), _SUM, ("y", "RR"),
    ],
    "sequence parallel": [
        ("x", "S0R"), CommPattern.GATHER_FWD_REDUCESCATTER_BWD, ("x", "RR"), ("· A, act", "RS0"), ("h", "RS0"),
        ("· B", "S0R"), ("y", "RR+P0"), CommPattern.REDUCESCATTER_FWD_GATHER_BWD, ("y", "S0R"),
    ],
    "vocabulary embedding": [("ids", "R"), ("look up E", "S0R"), ("y", "RR+P0"), _SUM, ("y", "RR")],
}  # fmt: skip


def _tensor(canvas: Canvas, x: float, y: float, spec: str, ranks: int, size: float = 50) -> None:
    """Centred on (x, y). Blocks are bands; copies, and terms of a sum, are a pile of cards."""
    left = x - size / 2
    top = y - size / 2
    band = size / ranks
    for rank in reversed(range(ranks)):
        if spec == "S0R":
            canvas.box(left, top + rank * band, size, band, rank_color(rank))
        elif spec == "RS0":
            canvas.box(left + rank * band, top, band, size, rank_color(rank))
        else:
            shift = rank * 15 / (ranks - 1)
            card = size - 10
            width = 12 if spec == "R" else card
            canvas.box(
                x - width / 2 - 7 + shift, top + 12 - shift, width, card, rank_color(rank), hatch="+" in spec
            )


def draw_pass(layer: str, ranks: int) -> Picture:
    stops = PASSES[layer][::2]
    steps = PASSES[layer][1::2]
    canvas = Canvas(392)
    gap = min(200, (WIDTH - 150) / len(steps))
    sent = [
        [s.value[back] for s in steps if isinstance(s, CommPattern) and s.value[back] in COLLECTIVES]
        for back in (0, 1)
    ]
    caption = f"{layer}: {', '.join(sent[0]) or 'nothing'} forward; {', '.join(sent[1][::-1]) or 'nothing'} backward"
    canvas.title(
        layer,
        "rows are tokens. Bands: a block on each rank; a pile: a copy on each; hatched: a sum still owed",
    )
    first = 60 + (WIDTH - 60 - gap * len(steps)) / 2
    for y, words in (100, "weights"), (185, "forward"), (320, "backward"):
        canvas.text(8, y, words, 8, MUTED, ha="left")
    for i, stop in enumerate(stops):
        assert isinstance(stop, tuple)
        (name, spec) = stop
        x = first + i * gap
        before = steps[i - 1] if i else None
        _tensor(canvas, x, 185, spec, ranks)
        canvas.text(x, 225, f"{name}: {spec}")
        if name != "ids":  # the gradient of a term is the sum's; where backward will sum, it is a term itself
            owed = isinstance(before, CommPattern) and before.backward in ("all_reduce", "reduce_scatter")
            spec = spec.partition("+")[0] + "+P0" * owed
            _tensor(canvas, x, 320, spec, ranks)
            canvas.text(x, 360, f"d{name}: {spec}")
    for i, step in enumerate(steps):
        x = first + (i + 0.5) * gap
        if isinstance(step, CommPattern):
            labels = [{"identity": "nothing", "split": "keep own"}.get(op, op) for op in step.value]
        else:
            symbol = step[0].split(",")[0][-1]
            labels = [step[0], f"d{symbol} only" if symbol == "E" else f"· {symbol}ᵀ, and d{symbol}"]
            _tensor(canvas, x, 100, step[1], ranks, 44)
            canvas.text(x, 135, f"{symbol}: {step[1]}")
        for label, y, way in zip(labels, (185, 320), (1, -1)):
            talks = label in COLLECTIVES
            reach = way * (gap / 2 - 34)
            if talks:
                canvas.box(x - 56, y - 47, 112, 18, BLANK, LINE)
                canvas.box(x, y - 29, 1, 29, LINE, "none")
                canvas.text(x, y - 38, label, 8.5, weight="bold")
            else:
                canvas.text(x, y - 14, label, 8.5, MUTED)
            canvas.arrow((x - reach, y), (x + reach, y), INK if talks else LINE, width=2 if talks else 1.3)
    return canvas.picture(caption)


def layer_explorer(layer: str = "column, then row", *, ranks: int = 4) -> Explorer:
    """Choose a layer, and see the layouts and messages of its forward and backward pass."""
    if layer not in PASSES or ranks not in range(2, 9):
        raise ValueError(f"choose 2 to 8 ranks and one of {list(PASSES)}")
    layers = w.Dropdown(options=list(PASSES), value=layer, description="layer")
    return Explorer(draw_pass, layer=layers, ranks=w.IntSlider(ranks, 2, 8, description="ranks"))
