"""Finds the splits, classes and labels of a folder in which each file, an image or a sound, is a sample."""
