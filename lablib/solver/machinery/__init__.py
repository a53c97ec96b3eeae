"""The plumbing under `solver`. No lesson needs it."""
