"""`Model` and its metadata: what formats produce, and all else consumes. Knows no format."""
