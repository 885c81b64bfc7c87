"""`hostler rerun`: a new run of an earlier run's code, arguments and options."""
