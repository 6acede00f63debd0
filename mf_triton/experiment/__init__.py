"""Runs and sweeps: the only code that knows Hydra and MLflow."""
