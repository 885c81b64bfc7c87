"""Experiments, their training loop and the actions of `hostler do`. This package imports no framework.

A worker calls `perform.perform` on its main thread. That builds an `ActionContext` and calls the action's function,
which reaches the framework through an `Engine`. The launcher imports only the light modules: `registry`, `settings`,
`model_folder` and `checkpoints`.
"""
