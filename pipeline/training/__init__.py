"""The one training loop, with its batches, samplers and optimiser."""
