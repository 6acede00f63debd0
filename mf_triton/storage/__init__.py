"""A name that the pickles of version 2 need."""
