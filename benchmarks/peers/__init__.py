"""Bindings for the peers that need more than an import."""
