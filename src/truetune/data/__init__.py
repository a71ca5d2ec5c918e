"""Files to token rows with targets, and the order in which a run takes them."""
