"""Reads and writes model files and the files in which training keeps its state."""
