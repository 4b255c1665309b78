"""Executors run the kernels of a compiled program."""
