"""From the name of a file, a folder or a Hub data set to its records."""
