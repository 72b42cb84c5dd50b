"""Running a `transformers` model on packed tokens: loading, attention, output heads and the start-up check."""
