"""One module for each kind of finding, or family of kinds."""
