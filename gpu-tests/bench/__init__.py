"""The parts of benchmark.py. Only `peers` needs PyTorch."""
