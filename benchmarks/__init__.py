"""Times against other software. Run ``python -m benchmarks``."""
