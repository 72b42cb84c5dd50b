"""The checks. Each takes a `Job` and reports rows to it, and an exception becomes its last row."""
