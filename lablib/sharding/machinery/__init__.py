"""The plumbing under `sharding`. No lesson needs it."""
