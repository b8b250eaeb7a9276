"""Measurements behind docs/benchmarks.md. Run each from the checkout, as `python -m benchmarks.<name>`."""

from pipeline.config.cores import share_the_machine

share_the_machine()
