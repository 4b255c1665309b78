"""Builds the native library with AddressSanitizer and UBSan, for a worker to load."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from onert_train.backends.native import library

_SOURCES = Path(library.__file__).with_name("csrc")
_BUILDS = Path(__file__).parents[2] / "build" / "fuzz"
# Unoptimised, because instrumented and unrolled kernels take very long to compile.
_FLAGS = "-shared -fPIC -std=c11 -pthread -gline-tables-only -ffp-contract=fast -fno-math-errno"
_FLAGS += " -fsanitize=address,undefined -fno-sanitize-recover=all -shared-libasan"


def runtime():
    """The path of ASan's own library, or None without clang and libclang-rt-dev."""
    for name in (f"libclang_rt.asan-{os.uname().machine}.so", "libclang_rt.asan.so"):
        if shutil.which("clang"):
            found = subprocess.check_output(["clang", f"-print-file-name={name}"], text=True).strip()
            if Path(found).is_absolute():
                return found
    return None


def build():
    """Holds one instruction set, under every name. It is built again only if the sources have changed."""
    isas = library.available_isas()
    isa = "avx2" if "avx2" in isas else isas[-1]
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.rglob("*.[ch]")))
    path = _BUILDS / f"{isa}-{hashlib.sha256(sources + _FLAGS.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        names = [f"-Dot_{each.stem.removeprefix('isa_')}=ot_only" for each in _SOURCES.glob("isa_*.c")]
        files = [x for x in _SOURCES.glob("*.c") if x.stem == f"isa_{isa}" or not x.stem.startswith("isa_")]
        partial = path.with_suffix(f".{os.getpid()}")
        subprocess.run(["clang", *_FLAGS.split(), *names, *files, "-lm", "-o", partial], check=True)
        partial.replace(path)
    return path


def environment(largest_mib):
    """ASan reserves terabytes of addresses, so its allocator stands in for a cap on them."""
    options = f"detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb={largest_mib}"
    return {"LD_PRELOAD": runtime(), "ASAN_OPTIONS": f"{options}:quarantine_size_mb=16:malloc_context_size=0"}
