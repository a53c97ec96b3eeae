"""The plumbing behind `verify`: pairing two models, watching their passes, comparing, and putting all back."""
