from recipes import operations_table


def test_table_of_operations_is_current():
    is_current = operations_table.PAGE.read_text() == operations_table.page()
    assert is_current, "docs/operations.md is stale. Run: python recipes/operations_table.py"
