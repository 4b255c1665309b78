"""Builds the native kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("onert_train/backends/native/csrc")

# A plain C library that ctypes loads. It is an extension only so that setuptools compiles and ships it.
kernels = Extension(
    "onert_train.backends.native._kernels",
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.rglob("*.h"))),
    extra_compile_args=[
        *("-std=c11", "-O2", "-g0", "-pthread", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fno-wrapv"),
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=True,
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
