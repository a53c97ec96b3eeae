"""The plumbing under `planner`. No lesson needs it."""
