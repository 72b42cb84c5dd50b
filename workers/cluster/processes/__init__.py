"""One process: its cores, threads, environment, output and descendants."""
