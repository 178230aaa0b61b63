"""Figures and wording that diagnoses and reports share."""
