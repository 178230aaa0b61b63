"""The finished rows on disk: their journals, their encoding, the join, and the checkpoint."""
