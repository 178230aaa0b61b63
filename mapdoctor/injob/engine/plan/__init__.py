"""Decides what runs where, and what counts. Nothing here touches a process, a file or a clock."""
