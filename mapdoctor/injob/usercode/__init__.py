"""The user's code as an object of study: whose it is, what it can reach, and whether that has changed."""
