"""Runs model-written programs where they can do no harm: under bubblewrap, or at a Sandbox Fusion service."""
