"""Federated training with Flower: an app to copy, in fleet/, and a way to run it on one machine."""

import os

# Before anything is imported, and for the processes that are started.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
