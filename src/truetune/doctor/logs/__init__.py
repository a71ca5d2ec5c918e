"""Training logs of any tool: reading them, and what they show."""
