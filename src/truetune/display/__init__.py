"""Findings and metrics, laid out for people."""
