"""Sweeps: search spaces, the sampler and pruner, the journal, and the loop that runs trials in the launcher."""
