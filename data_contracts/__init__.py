"""One pandera schema per table, and the only code that reads or writes a stored table. Internal."""

from data_contracts.names import Col, Parts, Views

__all__ = ["Col", "Parts", "Views"]
