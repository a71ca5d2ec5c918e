"""Rows to loss to update."""
