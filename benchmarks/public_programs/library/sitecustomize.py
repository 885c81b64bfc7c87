"""Starts the observer in every Python process of a run. Hostler's own `sitecustomize` comes first, and runs this."""

import training_observer

training_observer.install()
