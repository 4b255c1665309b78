"""Decodes, resizes and augments image files."""
