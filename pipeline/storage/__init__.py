"""The workspace, its stages, digests, cleaning and memory limits."""
