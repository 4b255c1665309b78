"""Scores a model, and guards its export."""
