"""Time, memory and accuracy. Run `python -m benchmarks --help`."""
