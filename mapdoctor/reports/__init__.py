"""Findings and the record, rendered for a terminal, Markdown, JSON and HTML."""
