"""Calls the function of an earlier run's operation on the rows that were blamed.

matching ──the same call──> subjects, loaders ──call(rows)──> trials ──fault──> investigation ──> display, pdb
"""
