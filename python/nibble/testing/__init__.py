"""Random matrices and a float64 reference, for tests and benchmarks."""
