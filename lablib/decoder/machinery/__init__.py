"""The plumbing under `decoder`: checking what a caller gives, and finding room for it. No lesson needs it."""
