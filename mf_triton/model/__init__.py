"""The trained model: the estimator, predictions, top-N lists, the model file and exports."""
