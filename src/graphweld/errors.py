"""The one exception and the one warning that graphweld raises on purpose."""


class GraphweldError(Exception):
    """Something the user can put right. The message names the file, input or node."""


class GraphweldWarning(UserWarning):
    """The answers are right, but something is slower than it could be, or a setting has no effect."""
