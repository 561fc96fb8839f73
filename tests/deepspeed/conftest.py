from worlds import world  # noqa: F401
