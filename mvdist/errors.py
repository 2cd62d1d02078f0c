"""The one error that fronts show without a traceback."""


class MvdistError(ValueError):
    """Something the user can put right: the message names the cause and, where there is one, the fix."""


class LeaseLost(MvdistError):
    """Another process has taken over a folder that this one held."""
