"""The plumbing behind the families' files."""
