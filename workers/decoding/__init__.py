"""The embedded engine's replica: scheduling, caches and sampling on one device."""
