"""The plumbing under `layers`. No lesson needs it."""
