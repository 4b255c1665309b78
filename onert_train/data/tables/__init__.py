"""Reads CSV and TSV files as people and spreadsheets save them."""

from onert_train.data.tables.reader import Table, read_table
from onert_train.data.tables.text import is_table

__all__ = ["Table", "is_table", "read_table"]
