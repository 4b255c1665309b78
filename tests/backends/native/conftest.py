import os

import pytest

from onert_train.backends.native import available_isas, library
from tests.backends.native.driver import Driver

# `make test` names those that it has just compiled, so that a stale one is never tested.
BUILDS = os.environ.get("TEST_BUILDS", "").split()
SEEDS_FOR_BUILDS = 16


@pytest.fixture(scope="session")
def drivers():
    drivers = {build: Driver(build) for build in BUILDS}
    yield drivers
    for driver in drivers.values():
        driver.stop()


@pytest.fixture(
    params=BUILDS or [pytest.param(None, marks=pytest.mark.skip("`make test` compiles the builds"))]
)
def build(request, monkeypatch, drivers):
    drivers[request.param].stand_in(monkeypatch)
    return request.param


@pytest.fixture(params=[*available_isas(), *BUILDS])
def isa(request, monkeypatch, drivers):
    monkeypatch.setattr(library, "data_cache_bytes", dict)  # The same blocks on every machine.
    if request.param in drivers:
        drivers[request.param].stand_in(monkeypatch)
    else:
        monkeypatch.setenv("ONERT_TRAIN_ISA", request.param)
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Emulated and instrumented kernels are slow, so further seeds and large batches wait for --thorough."""
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        if given.get("isa") in BUILDS and (
            given.get("seed", 0) >= SEEDS_FOR_BUILDS or given.get("batch", 1) > 2
        ):
            item.add_marker(pytest.mark.thorough)
