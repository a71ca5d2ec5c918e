"""Evidence to findings, whatever framework the evidence came from."""
