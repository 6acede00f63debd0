"""Predicting what each user picks next, from the order of their events."""
