"""Semantic segmentation: each pixel has a class."""
