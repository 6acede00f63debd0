"""Ranking items for a user from clicks, purchases or plays, by a softmax or BPR loss."""
