"""Readers for the user's text and images, and the order in which samples are drawn."""
