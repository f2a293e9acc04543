"""Measures gpusnap against its targets, beside NVIDIA's checkpoint: python3 -m benchmarks."""
