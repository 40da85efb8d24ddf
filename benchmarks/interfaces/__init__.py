"""The three original interfaces, each beside the native calls that do the same."""
