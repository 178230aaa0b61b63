"""Runs one task in the process that has the user's function."""
