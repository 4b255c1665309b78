"""Atomic writes, mapped tensors, scratch files and zips."""
