"""The rows' settings as arrays, and their keys, history and grammars."""
