"""Training events to edges."""
