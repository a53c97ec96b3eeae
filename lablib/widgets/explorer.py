"""Controls above a picture. The picture comes from a pure function, so the static view is the same view."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from .outputs import VIEW, Outputs
from .style import Picture


class Explorer:
    """Calls `draw` with the controls' values whenever one changes. `.controls` holds them by name.

    It displays as a live widget, and leaves its last picture in the notebook for readers without a kernel.
    """

    def __init__(self, draw: Callable[..., Picture], *extras: Any, **controls: Any) -> None:
        self._draw = draw
        self.controls = controls
        self._drawing = False
        self.picture = draw(**self._values())
        self._image = w.Image(
            value=self.picture.png, layout={"max_width": "100%", "width": f"{self.picture.width}px"}
        )
        self._problem = w.HTML()
        for control in controls.values():
            if hasattr(control, "style") and hasattr(control.style, "description_width"):
                control.style.description_width = "initial"
            if hasattr(control, "readout"):  # a slider: leave room for its track
                control.layout.min_width = f"{230 + 7 * len(control.description)}px"
                control.layout.width = control.layout.width or control.layout.min_width
            control.layout.margin = "2px 16px 2px 2px"
            control.observe(self._redraw, "value")
        row = w.HBox([*controls.values(), *extras], layout={"flex_flow": "row wrap"})
        self.widget = w.VBox([row, self._problem, self._image])
        self._outputs = Outputs(self.widget, self._image)

    def _values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _redraw(self, _: object) -> None:
        if self._drawing:  # `draw` may adjust one control to suit another
            return
        self._drawing = True
        try:
            self.picture = self._draw(**self._values())
        except ValueError as error:  # what the reader typed: say so, and keep the last good picture
            style = "color: var(--jp-error-color1, #D32F2F); line-height: 1.3; white-space: pre-wrap"
            self._problem.value = f'<pre style="{style}">{html.escape(str(error))}</pre>'
        else:
            self._problem.value = ""
            self._image.value = self.picture.png
            self._outputs.update(self.picture)
        finally:
            self._drawing = False

    def _ipython_display_(self) -> None:
        self._outputs.show(self.picture)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """For tools that take a single output from a value."""
        png, metadata = self.picture._repr_png_()
        bundle = {VIEW: self._outputs.view, "text/plain": repr(self), "image/png": png}
        return bundle, {"image/png": metadata}

    def __repr__(self) -> str:
        return repr(self.picture)
