"""Embedding: samples that belong together get vectors that are near each other."""
