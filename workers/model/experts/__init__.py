"""Mixtures of experts: where their parts are, and what a pass does with their routers."""
