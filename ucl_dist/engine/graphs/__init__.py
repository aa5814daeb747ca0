"""CUDA graphs of what the engine owns, so that a small step does not wait for Python to launch its kernels."""
