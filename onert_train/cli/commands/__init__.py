"""A subcommand is a module with a docstring, its `FLAGS`, and `run(job)`, which returns the exit status."""
