"""Models: loading, building, and selecting their weights."""
