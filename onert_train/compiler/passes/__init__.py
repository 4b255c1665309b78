"""Passes: each takes a graph and returns a graph with the same operand indices."""
