"""One training step, on any number of ranks. It knows no method's name."""
