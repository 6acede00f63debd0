"""Ratings, ids, splits, synthetic data and readers."""
