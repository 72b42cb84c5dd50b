"""Compares each fast part with plain code at start-up, so that a fault in one costs speed and never a result."""
