"""Turns the user's data into batches for the compiled steps."""
