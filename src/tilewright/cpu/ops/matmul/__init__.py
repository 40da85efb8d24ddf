"""The matrix product and its gradient on the CPU. Private."""
