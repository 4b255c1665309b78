"""Whole jobs: what an expert would do around a `Trainer`."""
