"""Terms of a loss, and the output layer that computes them in chunks."""
