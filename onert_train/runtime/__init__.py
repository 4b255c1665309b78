"""Binds a compiled step to memory and threads, and runs it."""
