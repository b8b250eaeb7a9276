"""One pandera schema per table, and the only code that reads or writes a stored table. Internal."""
