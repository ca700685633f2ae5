"""The errors that users see as one message, without a traceback."""


class InputError(ValueError):
    """A setting or a file is wrong. The message says what, where and what to do."""


class RunFailedError(RuntimeError):
    """The input was fine, but the run could not learn anything."""


class BadReplyError(ValueError):
    """One node's reply cannot be used. It costs that node its update and nothing more."""


class RefusedError(Exception):
    """A privacy guard said no. The text never depends on data, so it may leave the node."""
