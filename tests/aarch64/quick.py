"""A pytest plugin for the emulator: it thins out each test's cases, and fails a run that leaves a kernel out."""

import platform
from collections import defaultdict

import pytest

from onert_train.backends.native import available_isas, library, program

# Of each test, and in tests/ops of each operation.
MOST_CASES = 4
LEFT_OUT = {"xla", "reference", "baseline", "native-baseline"}
NOT_EMULATED = {
    "test_a_forked_child_gets_its_own_workers": "qemu 7 aborts when a forked child starts a thread",
    "test_a_step_holds_no_more_than_its_allowance": "it counts on files being mapped at multiples of 2 MiB",
}
# No other test reaches its kernel, which only `baseline` has a use for.
ONLY_PORTABLE = "test_a_small_device_needs_no_scratch_and_no_packing"
# aarch64.mk tests bfloat16 on another core.
unused = set(library.load().kernels) - {"bfloat_gemm"}


def pytest_report_header():
    return f"{platform.machine()}, {' '.join(available_isas())}: {library.PATH}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    groups = defaultdict(list)
    for item in items:
        if reason := NOT_EMULATED.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason))
        given = getattr(getattr(item, "callspec", None), "params", {})
        names = {given.get(key) for key in ("isa", "backend")}
        if item.originalname == ONLY_PORTABLE or not LEFT_OUT & names:
            groups[item.function, id(given.get("row"))].append(item)
    kept = {item for cases in groups.values() for item in cases[:: -(-len(cases) // MOST_CASES)]}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True)
def _note_kernels(monkeypatch):
    encode = program._encode

    def noting(commands, *others):
        unused.difference_update(command.kernel for command in commands)
        return encode(commands, *others)

    monkeypatch.setattr(program, "_encode", noting)


def pytest_sessionfinish(session):
    if unused:
        print(f"\nNo test ran these kernels; add one to tests/aarch64/quick.txt: {' '.join(sorted(unused))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
