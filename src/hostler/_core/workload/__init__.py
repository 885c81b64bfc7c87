"""What a run and a sweep have in common, inside their launcher."""
