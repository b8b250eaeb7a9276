"""A/B tests: who is in which arm, and what the logs say of them."""
