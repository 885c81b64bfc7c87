"""The user's project: its source files, its snapshot, its requirements and its commit."""
