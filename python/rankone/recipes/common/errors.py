from rankone._tools.errors import UserError, first_line

__all__ = ["DataError", "RecipeError", "first_line"]

RecipeError = UserError


class DataError(RecipeError):
    """The user's own iterable failed to give a batch."""
