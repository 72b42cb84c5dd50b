"""Devices and processes. Everything here takes plain arrays of tokens and knows nothing of sessions."""
