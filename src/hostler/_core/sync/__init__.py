"""Copying a run's files between machines."""
