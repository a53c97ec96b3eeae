"""A widget's outputs in a notebook: its controls, a line about them, and a copy of its picture.

Controls die with their kernel, and JupyterLab then shows an error in place of everything else in their output.
So the picture has an output of its own, which is kept up to date, and which is saved like any image.
"""

import atexit
from collections.abc import Mapping

import ipywidgets as w
from IPython import get_ipython
from IPython.display import display

from .style import Picture

VIEW = "application/vnd.jupyter.widget-view+json"

# No Python runs when a notebook is opened or its kernel restarts, so a style sheet chooses what to show.
# nbval compares this text: after a change, save every notebook anew.
_OUTPUT = ".jp-OutputArea-child"
_LIVE = ".lablib-widget:not(.jupyter-widgets-disconnected)"
_NOTE = f"{_OUTPUT}:has(.lablib-note)"
_HIDDEN = (
    # While the controls work: the line and the copy. The widget's own image also follows them after a page reload.
    f"{_OUTPUT}:has({_LIVE}) + {_NOTE}",
    f"{_OUTPUT}:has({_LIVE}) + {_NOTE} + {_OUTPUT}",
    # Once they do not: the controls, or the error in their place.
    f"{_OUTPUT}:has(> .lm-Panel):has(+ {_OUTPUT} .lablib-note):not(:has({_LIVE}))",
    # Other front ends show the copy unless `_LIVE_STYLE` hides it, and one picture is enough.
    f".lablib-image:not({_OUTPUT} *)",
)
_NOTE_HTML = (
    f"<style>{', '.join(_HIDDEN)} {{ display: none !important }}</style>"
    '<p class="lablib-note"><em>No controls, or dead ones? Then this is a saved picture. '
    "Run the cell for its controls, after the cells above it.</em></p>"
)

# The same for any other front end, whose class names we do not know. This sheet is part of the widget, so it is in
# the page only while controls are. Their output is the one that stands just before the output with the line.
_ANY_NOTE = f"div:has({_LIVE}):not(:has(.lablib-note)) + div:has(.lablib-note)"
_LIVE_STYLE = (
    f"<style>{_ANY_NOTE}, {_ANY_NOTE} + div {{ display: none !important }} "
    f"{_LIVE} img.lablib-image {{ display: block !important }}</style>"
)


class Outputs:
    """Shows `widget`, which holds `image`, so that its last picture outlives the kernel."""

    def __init__(self, widget: w.Box, image: w.Image) -> None:
        widget.children += (w.HTML(_LIVE_STYLE, layout={"display": "none"}),)
        widget.add_class("lablib-widget")
        image.add_class("lablib-image")
        self._widget = widget
        self._id: str = widget.model_id
        self._shown = False

    @property
    def view(self) -> Mapping[str, int | str]:
        """What a front end needs to find the widget. ipywidgets 7 has no method that returns it."""
        return {"version_major": 2, "version_minor": 0, "model_id": self._id}

    def show(self, picture: Picture) -> None:
        if getattr(get_ipython(), "kernel", None) is None:  # a terminal or a rank, where no control can work
            display(picture)
            return
        display({VIEW: self.view}, raw=True)
        display({"text/html": _NOTE_HTML}, raw=True)
        display(picture, display_id=self._id)
        self._shown = True
        # JupyterLab marks controls as dead at a restart, but not at a shutdown.
        atexit.register(self._widget.close)

    def update(self, picture: Picture) -> None:
        if self._shown:
            display(picture, display_id=self._id, update=True)
