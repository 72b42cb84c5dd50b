"""verl's tools and call parsers."""
