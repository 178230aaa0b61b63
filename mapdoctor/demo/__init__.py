"""The two jobs of `mapdoctor demo`. They are ordinary scripts, which know nothing of mapdoctor."""
