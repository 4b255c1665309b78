"""Times one training step of onert_train beside other frameworks: `python -m recipes.benchmarks`."""

import os

# Before anything is imported, and for the processes that are started.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
