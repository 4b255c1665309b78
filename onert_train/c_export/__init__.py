"""Writes a trainer's step as a self-contained C library."""

from onert_train.c_export.export import CLibrary, export_c

__all__ = ["CLibrary", "export_c"]
