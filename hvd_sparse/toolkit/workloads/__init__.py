"""The models and data that the demo and the benchmarks train."""
