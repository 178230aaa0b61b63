"""Calls the function of an earlier run's operation on the rows that were blamed.

matching ──the same call──> subjects ──call(rows)──> trials ──fault──> investigation ──> display, pdb
"""
