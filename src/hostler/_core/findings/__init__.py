"""Says why a run is slow, stuck or not learning, from what `integrations/loop/` and the agents report.

Each file but `watch.py` is pure: it takes observations with their times, and returns a finding or None. A false alarm
is worse than silence, so each waits until the evidence has lasted. `benchmarks/findings.py` measures both.
"""
