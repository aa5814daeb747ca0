"""The simulated GPU, which has values, and the null device, which has the real host code. See docs/gpu.md."""
