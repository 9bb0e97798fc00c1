"""Keeping one isolated worker alive, and giving each accepted request exactly one reply."""
