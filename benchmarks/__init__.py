"""Times Sluice beside stock TensorFlow, XLA and JAX. Run `python -m benchmarks --help`."""
