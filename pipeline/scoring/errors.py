"""What a model raises for a request that it cannot answer."""


class RequestError(ValueError):
    """A mistake in a request or a condition. The message alone says what to change."""
