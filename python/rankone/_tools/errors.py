"""Errors as one line of text."""


class UserError(Exception):
    """A problem that the user can mend. The command prints it on one line, with no traceback."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, which may run to many lines."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def with_type(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
