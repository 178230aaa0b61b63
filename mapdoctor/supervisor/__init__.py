"""Watches a job from outside. Watchdogs follow its progress, and a scheduler takes snapshots where it stops."""
