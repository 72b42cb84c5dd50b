"""Set-up, measurements and benchmarks. They are not part of the package."""
