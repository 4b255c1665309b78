"""Reads array files."""
