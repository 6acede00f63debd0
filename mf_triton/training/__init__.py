"""The one epoch loop, and what it needs around it."""
