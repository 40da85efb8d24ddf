"""What planning knows of the processor: its cores, its caches and its rates. Private."""
