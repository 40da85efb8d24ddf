"""The operators, each with its gradient, and the functions on tensors that call them."""
