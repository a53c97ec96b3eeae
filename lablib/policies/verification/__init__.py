"""`verify`: does a sharded model compute what the whole one does, and if not, where does it first go wrong?"""

from .verify import Findings, verify

__all__ = ["Findings", "verify"]
