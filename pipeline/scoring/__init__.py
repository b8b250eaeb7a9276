"""Queries, frozen scorers and their lists. Copied into each registered model, so it imports only itself."""
