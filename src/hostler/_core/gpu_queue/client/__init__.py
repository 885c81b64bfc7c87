"""The queue as a launcher uses it: what a job asks for, its place, and its lease."""
