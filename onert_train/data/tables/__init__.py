"""Reads tables as people, spreadsheets and programs save them."""

from onert_train.data.tables.formats import is_table
from onert_train.data.tables.reader import Table, read_table

__all__ = ["Table", "is_table", "read_table"]
