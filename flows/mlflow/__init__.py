"""Tracking, the registry and the served model."""
