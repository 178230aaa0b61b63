"""Live processes into observations."""
