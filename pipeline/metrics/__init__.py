"""Metrics, views and statistics, on tensors."""
