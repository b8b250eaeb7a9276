"""Events to parts and views."""
