"""Point at a part of a picture to read about it. A style sheet does all of it, so it needs no JavaScript."""

import html
from collections.abc import Callable

import ipywidgets as w

from .explorer import Explorer
from .style import INK, Picture, Spot

_STYLE = f"""<style>
.lablib-sheet {{ position: relative }}
.lablib-sheet > div {{ position: static !important }}
.lablib-spot {{ position: absolute; inset: 0; cursor: help }}
.lablib-spot:hover {{ background: #1F232830 }}
.lablib-tip {{ display: none; position: absolute; z-index: 1; max-width: 48%; padding: 4px 8px; border-radius: 4px;
  background: {INK}; color: white; line-height: 1.4; white-space: pre-wrap; overflow-wrap: anywhere;
  pointer-events: none }}
.lablib-spot:hover + .lablib-tip {{ display: block }}
</style>"""


class PointableExplorer(Explorer):
    """An explorer with a clear sheet over its picture, which holds the picture's spots."""

    def __init__(self, draw: Callable[..., Picture], *extras: w.Widget, **controls: w.Widget) -> None:
        self._sheet = w.HTML(layout={"grid_area": "1 / 1", "margin": "2px"})
        self._sheet.add_class("lablib-sheet")

        def draw_both(**values: object) -> Picture:
            picture = draw(**values)
            self._sheet.value = _STYLE + "".join(_as_html(spot) for spot in picture.spots)
            return picture

        super().__init__(draw_both, *extras, **controls)
        image = self._image
        image.layout.grid_area = "1 / 1"
        image.layout.margin = "2px"
        image.layout.width = "calc(100% - 4px)"  # its margins
        column = f"minmax(0, {self.picture.width + 4}px)"
        both = w.GridBox([image, self._sheet], layout={"grid_template_columns": column})
        self.widget.children = [both if child is image else child for child in self.widget.children]


def _as_html(spot: Spot) -> str:
    """The words go beside the spot, towards the middle of the picture, where there is room."""
    outline = ", ".join(f"{x:.2%} {y:.2%}" for x, y in spot.outline)
    xs, ys = zip(*spot.outline)
    x = (min(xs) + max(xs)) / 2
    y = (min(ys) + max(ys)) / 2
    across = f"left: {x:.1%}" if x < 0.5 else f"right: {1 - x:.1%}"
    down = f"top: calc({y:.1%} + 12px)" if y < 0.5 else f"bottom: calc({1 - y:.1%} + 12px)"
    return (
        f'<div class="lablib-spot" style="clip-path: polygon({outline})"></div>'
        f'<div class="lablib-tip" style="{across}; {down}">{html.escape(spot.words)}</div>'
    )
