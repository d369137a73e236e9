"""The exception that both the generator and the host tool raise for invalid input."""


class RadiofixError(Exception):
    """An error for the user: one line that names the cause and, where there is one, the remedy."""
