"""Random filters, each asked of Tilewright in many ways that should all take about as long."""
