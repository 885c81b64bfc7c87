"""The modules that are built on Optuna. `search.study.Search` drives them.

Optuna is slow to import, so import these inside the function that needs them.
"""
