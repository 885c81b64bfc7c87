"""`--queue`: a machine's queue for devices, which its users share without a daemon or a file."""
