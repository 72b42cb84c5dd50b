"""The checks. Each takes a `Job` and reports findings to it, and an exception becomes its last finding."""
