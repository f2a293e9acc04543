"""Measures gpusnap beside NVIDIA's checkpoint: python3 -m benchmarks."""
