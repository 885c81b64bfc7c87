"""Saves and restores what a training changes in the user's objects and variables, and its library does not save."""
