"""`--track`: copying a run's events to MLflow."""
