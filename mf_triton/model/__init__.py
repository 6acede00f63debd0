"""A trained model, in NumPy and Arrow alone: its kinds, its lists, its metrics and its file.

A logged MLflow model carries this folder as it is, under another name, so its imports are relative.
"""
