"""The built-in scorers. `registry` says which one a `data_source` gets."""
