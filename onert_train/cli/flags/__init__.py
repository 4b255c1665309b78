"""Makes flags, their help and their errors from the table of options."""
