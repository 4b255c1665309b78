"""One module for each framework, whose `build(job)` returns its training step."""
