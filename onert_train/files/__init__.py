"""Atomic writes, mapped tensors and scratch files."""
