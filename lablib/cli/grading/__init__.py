"""The parts of `lablib grade`."""
