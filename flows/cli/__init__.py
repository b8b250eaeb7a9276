"""The commands and their terminal output."""

from flows.cli.arguments import main

__all__ = ["main"]
