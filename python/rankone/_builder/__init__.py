"""Finds or builds the compiled extension.

pip's build backend uses this package without the rest of rankone, so its imports are relative.
"""
