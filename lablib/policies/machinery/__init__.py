"""The plumbing under `policies`. No lesson needs it."""
