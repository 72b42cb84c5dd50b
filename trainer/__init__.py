"""The driver: entry point, fit loop, data, advantages, validation and tracking."""

from trainer.import_guard import protect_our_packages

protect_our_packages()
