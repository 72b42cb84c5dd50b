"""Rows: reading files, checking them, and drawing batches."""
