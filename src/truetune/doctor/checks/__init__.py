"""The checks that `watch` makes. Each takes evidence and yields findings."""
