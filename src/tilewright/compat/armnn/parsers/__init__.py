"""The parsers. Each makes one layer of the graph that `tilewright.graph` reads from a file."""
