"""Reads image files and their labels."""
