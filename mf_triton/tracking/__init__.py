"""MLflow: its store, the logger of a run, and the model that is logged with it."""
