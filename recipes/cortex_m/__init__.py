"""Trains a model in 64 KiB of RAM on an emulated Cortex-M4, and holds the result against Python's."""
