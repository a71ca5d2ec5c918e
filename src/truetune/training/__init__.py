"""The one training loop, and the proofs around it."""
