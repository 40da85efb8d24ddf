"""The candidates and kernels of each operation. Private."""
