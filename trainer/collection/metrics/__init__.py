"""The figures of a batch of scored sessions, under verl's names."""
