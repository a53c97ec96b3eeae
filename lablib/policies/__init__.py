"""Shard a finished model from outside, by a table of which module gets which split. Start with `policy.py`."""
