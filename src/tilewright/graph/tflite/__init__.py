"""Reads TFLite files. `parsing.parse` gives their contents, and `importer.to_graph` a graph."""
