"""The process's resident memory as the kernel counts it, and how what was freed goes back to the system."""

from __future__ import annotations

import gc
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from math import inf
from pathlib import Path

from onert_train.files.pages import LIBC, advise, evict_all_pages
from onert_train.ir.errors import LimitError, OptionError
from onert_train.ir.types import ceil_div

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.
# A part of a library that was never written comes back from its file. Its permissions alone do not tell: the linker
# makes addresses read-only once it has written them.
_UNWRITTEN = re.compile(
    r"^(\w+)-(\w+) (r-.p .*\.so[.\d]*)\n(?:\w+:.*\n)*?Anonymous: +0 kB\n(?:\w+:.*\n)*?Swap: +0 kB",
    re.MULTILINE,
)
# The linker's tables lie at a library's start. NumPy's generators load OpenSSL, and its linear algebra Fortran's.
_FINISHED_CODE = r"r--p 0+ |r-xp .*/(?:libcrypto|libgfortran|libquadmath|tokenizers)[^/]*$"
_MIB = 2**20
_SPREAD = _MIB  # What the process holds differs by this much between two runs.
_limit = ContextVar[float]("memory limit", default=inf)
_postponed = ContextVar[tuple[int, str]]("what did not fit", default=(0, ""))
_peaks_with_children: list[int] = []


def resident_bytes() -> int:
    return _status("VmRSS")


def mapped_bytes() -> int:
    return _status("RssFile")


def anonymous_bytes() -> int:
    """Returns the resident memory that no file backs, and that so cannot be evicted."""
    return _status("RssAnon")


def peak_resident_bytes() -> int:
    return max([_status("VmHWM"), *_peaks_with_children])


def note_child(peak: int) -> None:
    """Counts the peak of a child that this process has waited for. They share their libraries."""
    with suppress(OptionError):
        _peaks_with_children.append(peak + anonymous_bytes())


def _status(key: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text(errors="replace")):
            return 1024 * int(found[1])
    raise OptionError(
        "`memory_limit` needs Linux's count of resident memory, in /proc. Bound the step with `memory_budget`"
    )


def give_back(collects: bool = True) -> None:
    """Returns to the system the pages of mapped files, and the heap's free ones. Collecting cycles takes longest."""
    if collects:
        gc.collect()
    evict_all_pages()
    trim_heap()


def trim_heap() -> None:
    with suppress(AttributeError):  # Only glibc has it, and only glibc keeps so much.
        LIBC.malloc_trim(0)


def evict_finished_code() -> None:
    """Evicts the code of libraries that importing and reading have used, and training does not."""
    evict_libraries(_FINISHED_CODE)


def evict_libraries(parts: str = "") -> None:
    """Evicts the unwritten parts of libraries whose line in /proc matches, before work that uses little of them."""
    for start, end, line in _UNWRITTEN.findall(Path("/proc/self/smaps").read_text(errors="replace")):
        if re.match(parts, line):
            advise(int(start, 16), int(end, 16) - int(start, 16), mmap.MADV_DONTNEED)


@cache
def keep_heap_small() -> None:
    """Has glibc keep one heap for all threads from now on, and only small blocks in it."""
    _map_apart(2**18)
    with suppress(AttributeError):
        LIBC.mallopt(_M_ARENA_MAX, 1)


@contextmanager
def large_blocks_apart() -> Iterator[None]:
    """Keeps large blocks out of the heaps for a while. Nothing trims the heap of a thread that has ended."""
    if keep_heap_small.cache_info().currsize:
        yield
        return
    _map_apart(2**21)
    try:
        yield
    finally:
        _map_apart(2**25)  # Where glibc's own adjustment, which cannot be turned on again, would end.


def _map_apart(nbytes: int) -> None:
    """Gives each block from this size on its own mapping, so that freeing it gives it back."""
    with suppress(AttributeError):
        for setting in ((_M_MMAP_THRESHOLD, nbytes), (_M_TRIM_THRESHOLD, 2 * nbytes)):
            LIBC.mallopt(*setting)


@contextmanager
def limiting(nbytes: int | None) -> Iterator[None]:
    """Tells the readers of data within the block, which know no plan, of the process's limit."""
    token, refusal = _limit.set(inf if nbytes is None else nbytes), _postponed.set((0, ""))
    try:
        yield
        _refuse_postponed(0)
    except Exception as error:  # Any other fault may be due to the data that was left out.
        _refuse_postponed(error.smallest_bytes - _SPREAD if isinstance(error, LimitError) else 0)
        raise
    finally:
        _limit.reset(token)
        _postponed.reset(refusal)


def postpone_refusal(needed: int, cause: str) -> None:
    """Notes that a reader left out what would have taken the process to `needed` bytes.

    The step is then refused with a figure that serves both. Failing that, the end of `limiting` refuses.
    """
    _postponed.set(max(_postponed.get(), (needed, cause)))


def postponed_bytes() -> int:
    return _postponed.get()[0]


def _refuse_postponed(for_step: int) -> None:
    needed, cause = _postponed.get()
    if needed and for_step < needed + _MIB:
        raise limit_refused(int(_limit.get()), max(needed, for_step), cause) from None


def present_limit() -> float:
    """Returns what `limiting` was given. Infinite if there is no limit."""
    return _limit.get()


def limit_refused(limit: int, needed: int, cause: str) -> LimitError:
    least = ceil_div(needed + _SPREAD, _MIB)
    return LimitError(
        f"a memory limit of {limit / _MIB:.4g}MiB cannot be kept. The least that would do is "
        f"`memory_limit={least}MiB`: {cause}",
        least * _MIB,
        cause,
    )
