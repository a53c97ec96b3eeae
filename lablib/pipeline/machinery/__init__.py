"""The plumbing under `pipeline`. No lesson needs it."""
