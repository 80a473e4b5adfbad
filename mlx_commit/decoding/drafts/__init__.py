"""Guesses at the next tokens, and how many of them are worth a pass's time."""
