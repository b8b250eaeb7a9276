"""Item media to vectors."""
