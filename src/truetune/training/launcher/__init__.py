"""Several torch devices under the one loop, which stays in the caller's process."""
