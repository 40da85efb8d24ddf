"""The thread pool, its launcher, the programs that it runs and their scratch. Private."""
