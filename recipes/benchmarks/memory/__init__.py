"""Measures memory, and what a memory budget costs: `python -m recipes.benchmarks.memory`."""
