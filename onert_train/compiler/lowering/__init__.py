"""Places operations on backends, and puts them in linear order."""
