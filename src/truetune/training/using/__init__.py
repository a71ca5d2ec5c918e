"""A finished run in use: evaluation, predictions and chats."""
