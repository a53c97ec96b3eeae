"""What carries a message: process groups, torchrun and shared memory. `routes.py` is the way in."""
