"""The plumbing under `comm`. No lesson needs it."""
