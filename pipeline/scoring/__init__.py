"""Queries, frozen scorers and the one ranker. Copied into each registered model, so it imports only itself."""
