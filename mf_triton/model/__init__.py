"""The trained model: the estimator, scoring, top-N lists, its file and its exports."""
