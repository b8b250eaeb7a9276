"""Measuring trained models on the views, and comparing them."""
