"""One module or package for each library that is watched. They hold all of the patches."""
