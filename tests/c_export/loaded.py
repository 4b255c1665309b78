"""Calls an exported library from the tests."""

import ctypes
import os

import numpy as np

import onert_train as ot
from recipes.benchmarks.c_targets import TARGETS, Target

OK, BAD_ARENA, BAD_ARGUMENT, NOT_FINITE, DAMAGED, FOREIGN, _, FOREIGN_MODEL = range(8)
QUICKEST = Target(os.environ.get("CC", "clang" if TARGETS["clang"].can_build else "gcc"))


class Loaded:
    """A library in this process. Unoptimised, since that compiles ten times as fast."""

    def __init__(self, trainer, folder, **settings):
        self.summary, self.rate = ot.export_c(trainer, folder, **settings), trainer.optimizer.learning_rate
        self._c = ctypes.CDLL(str(QUICKEST.build(folder, flags="-O0 -shared -fPIC -pthread")))
        # Bytes before and behind the arena must stay as they are.
        self._memory = np.full(self.summary.arena_bytes + 256, 0x5A, np.uint8)
        start = 64 + -self._memory.ctypes.data % 64
        self.arena = self._memory[start : start + self.summary.arena_bytes]
        self._fences = self._memory[:start], self._memory[start + len(self.arena) :]
        assert self.call("init", len(self.arena)) == OK

    def call(self, function, *arguments, arena=None):
        def converted(x):
            return (
                x.ctypes
                if isinstance(x, np.ndarray)
                else (ctypes.c_float if isinstance(x, float) else ctypes.c_size_t)(x)
            )

        result = getattr(self._c, f"model_{function}")(
            *map(converted, (self.arena if arena is None else arena, *arguments))
        )
        assert all((fence == 0x5A).all() for fence in self._fences)
        return result

    def step(self, *arrays):
        loss = np.zeros(1, "float32")
        assert self.call("train_step", *arrays, self.rate, loss) == OK
        return loss[0]

    def state(self):
        address = np.zeros(1, np.uintp)
        assert self.call("save_state", address) == OK
        return ctypes.string_at(int(address[0]), self.summary.state_bytes)
