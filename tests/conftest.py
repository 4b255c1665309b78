import os
import signal
import sys

import pytest

# A shell starts its background jobs with Ctrl-C ignored, which the package respects.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests compile thousands of tiny functions and run each once.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Libraries read these when they are imported.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    if files := sys.modules.get("tests.formats.onnx.files"):
        files.reseed()


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the cases that are too slow for every run")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only with --thorough")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    slow = {item for item in items if item.get_closest_marker("thorough") or _is_further_sample(item)}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


def _is_further_sample(item):
    """XLA takes a tenth of a second to compile a sample or its oracle, so a run tries only some from each row."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if "row" not in given or "sample" not in given:
        return False
    samples, backend, with_constant = given["row"].samples, given.get("backend"), "constant" in item.name
    if backend == "xla":
        return with_constant or given["sample"] is not samples[-1]
    if "oracle" in item.name or "matches_jax" in item.name:
        return given["sample"] not in (*samples[:3], *samples[::-3])
    return with_constant and backend == "reference"
