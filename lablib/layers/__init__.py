"""Layers whose weights are split along one mesh axis, and what training them needs. Start with `linear.py`."""
