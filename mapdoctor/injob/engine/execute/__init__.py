"""The ways to run tasks, behind one protocol, and the choice among them."""
