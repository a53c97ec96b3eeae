"""The names of `request.py` and `machinery/options.py` that the command line imports."""

from .machinery.options import PerRow, requests  # noqa: F401
from .request import Options, Request  # noqa: F401
