"""The modules that are built on Optuna. `sweep.study.Search` drives them.

Optuna is slow to import, so import these inside the function that needs them.
"""
