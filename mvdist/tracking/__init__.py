"""MLflow: an embedded store by default, or the server in MLFLOW_TRACKING_URI."""
