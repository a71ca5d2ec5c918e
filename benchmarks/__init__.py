"""Timings of truetune beside its peers. Not part of the package."""
