"""The names of `machinery/limits.py` that the command line imports."""

from .machinery.limits import MOST_ROWS, check_length, check_rows, context_of  # noqa: F401
