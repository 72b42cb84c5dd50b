"""The driver: entry point, fit loop, data, advantages, validation and tracking."""

from trainer.run.import_guard import protect_our_packages

__version__ = "0.1.0"

protect_our_packages()
