"""Errors of tierstore's own. Bad arguments and bad settings raise ValueError."""


class Unavailable(ConnectionError):
    """The daemon cannot be reached or started, or could not do what must not fail silently."""
