"""A sweep as several jobs of a scheduler, which share nothing but its folder.

Every job is a launcher with a `SweepLoop` of its own, and keeps up with the others by reading the journal. One launcher
with an agent in each job would be less code, but the end of its job would interrupt every trial, and it would hold its
GPU until the last trial had ended.
"""
