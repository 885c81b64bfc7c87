"""The life of a launch, from the command to the last notice. Begin with `states.py`."""
