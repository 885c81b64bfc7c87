"""From the options and arguments of a command or a Python call to a job."""
