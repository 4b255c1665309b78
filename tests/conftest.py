import os

# The tests compile thousands of tiny functions and run each once.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also the cases that are too slow for every run")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: runs only with --thorough")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    slow = {item for item in items if item.get_closest_marker("thorough") or _is_further_xla_sample(item)}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


def _is_further_xla_sample(item):
    """XLA takes a tenth of a second to compile each sample, so a run tries it on two from each row."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if given.get("backend") != "xla" or "row" not in given:
        return False
    return "constant" in item.name or given["sample"] not in (
        given["row"].samples[0],
        given["row"].samples[-1],
    )
