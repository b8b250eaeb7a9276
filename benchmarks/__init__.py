"""Measurements behind docs/benchmarks.md. Run each from the checkout, as `python -m benchmarks.<name>`."""
