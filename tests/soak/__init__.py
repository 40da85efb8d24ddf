"""Random problems and damaged files, for as long as there is time: `python -m tests.soak`."""
