"""Presentation of runs and sweeps: text, live views, the HTML report, and notebook output.

Views read only the run folder, so they run in any process, during a run or after it. The exception is
`sweep_progress`, which the launcher draws from the state of the sweep's loop.
"""
