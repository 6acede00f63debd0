"""Predicting the rating that a user would give, by the squared loss."""
