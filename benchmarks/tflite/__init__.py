"""TFLite models, beside LiteRT."""
