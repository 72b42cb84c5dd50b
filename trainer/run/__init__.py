"""A run as a whole: its launch and restarts, signals, the terminal, and the files that it takes to other nodes."""
