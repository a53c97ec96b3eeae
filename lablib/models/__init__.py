"""A file for each family of models. Each registers itself with `policies`."""

from . import families  # noqa: F401
