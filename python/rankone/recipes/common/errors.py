class RecipeError(Exception):
    """A problem that the user can mend. The command prints it on one line, with no traceback."""


class DataError(RecipeError):
    """The user's own iterable failed to give a batch."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, which may run to many lines."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
