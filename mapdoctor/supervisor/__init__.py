"""The loop that watches a job from outside: watchdogs decide when to look, and findings when to speak or act."""
