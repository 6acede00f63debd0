# Synchronous averaging of the workers' changes.
mode: model_average
