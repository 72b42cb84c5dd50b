"""Each API's requests as an `Asked`, and an `Answer` in each API's own shape."""
