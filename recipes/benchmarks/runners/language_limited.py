"""The same step within a limit on the whole process's memory."""

from __future__ import annotations

from functools import partial

from ..workloads import LANGUAGE_LIMIT_MIB
from . import language_onert_train

build = partial(language_onert_train.build, memory_limit=f"{LANGUAGE_LIMIT_MIB}MiB")
