"""Runs programs in another build of the C: one for another CPU, or with a sanitizer. See builds.mk."""

import ctypes
import subprocess
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from onert_train.backends.native import library
from onert_train.backends.native.commands import integers
from onert_train.backends.native.program import Program

BUILDS = Path(__file__).parents[3] / "build" / "drivers"


class Driver:
    """A process of driver.c. It stops at the first fault, and the next test gets a new one."""

    def __init__(self, build):
        self._build, self._process = build, None

    def stand_in(self, monkeypatch):
        """Takes the library's place for the rest of a test."""
        if self._process is None:
            self._start()
        monkeypatch.setattr(library, "load", lambda: self._library)
        monkeypatch.delenv(library.ISA_VARIABLE, raising=False)
        assemble = Program.__init__

        def assemble_for_the_driver(program, *arguments):
            assemble(program, *arguments)
            program._run = partial(self._run, program.words, program._memory)

        monkeypatch.setattr(Program, "__init__", assemble_for_the_driver)

    def stop(self):
        """Fails with the process's report, unless it ends well."""
        process, self._process = self._process, None
        if process is None:
            return
        with suppress(BrokenPipeError):
            process.communicate()
        with self._report as report:
            if process.wait():
                report.seek(0)
                pytest.fail(
                    f"{self._build} exited with {process.returncode}:\n{report.read()}", pytrace=False
                )

    def _start(self):
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`stop` closes it)
        self._process = subprocess.Popen(
            [BUILDS / self._build], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._report
        )
        greeting = self._process.stdout.readline().decode()
        if not greeting:
            self.stop()
        name, lanes, tile_vectors, has_bfloats, *kernels = greeting.split()
        numbers = {kernel: number for number, kernel in enumerate(kernels)}
        isas = {name: library.Isa(0, int(lanes), int(tile_vectors), has_bfloats=has_bfloats == "1")}
        self._library = library.load()._replace(kernels=numbers, isas=isas)

    def _run(self, words, memory, _program_address, _table_address, first, end, lookup):
        request, regions = [integers(first, end, words.nbytes, len(memory.table)), words.tobytes()], []
        for region, row in enumerate(memory.table.tolist()):
            before = memory._arrays[region].tobytes() if region in memory._arrays else b""
            request += [integers(len(before), *row), before]
            regions.append((row[0], before))
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
        status, lookup[0], lookup[1] = np.frombuffer(self._receive(3 * 8), np.int64).tolist()
        for address, before in regions:
            # Constants may lie in read-only pages.
            if (after := self._receive(len(before))) != before:
                ctypes.memmove(address, after, len(after))
        return status

    def _receive(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            self.stop()
            pytest.fail(f"{self._build} ended in the middle of a reply")
        return data
