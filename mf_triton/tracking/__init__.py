"""MLflow: its store, the logger of a run, and the model that is logged with it."""

import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this when it is imported.
