"""The blend, the champion, promotion and the refit."""
