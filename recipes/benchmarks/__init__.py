"""Times one training step of onert_train beside other frameworks: `python -m recipes.benchmarks`."""
