"""A simulated GPU, on which the GPU path is tested and counted. docs/gpu.md says what it can and cannot see."""
