"""`rankone._rates` of old pickles. This import puts its successor in its place."""

import rankone._checkpoint.version_1.pickles  # noqa: F401
