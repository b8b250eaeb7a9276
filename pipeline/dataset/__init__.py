"""The tables, split, graph and features together, and as tensors."""
