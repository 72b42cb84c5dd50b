"""Settings: the typed schema, the Hydra YAML made from it, and the checks on both."""
