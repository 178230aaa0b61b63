"""Typed observations, the run that they add up to, and the run folder in which they are kept."""
