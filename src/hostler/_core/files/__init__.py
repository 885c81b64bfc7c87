"""The files that a run sees and leaves: its snapshot in place of later edits, its data, and its outputs.

`View` decides where each path leads. Python processes get it through `hooks.py`, and other programs as real files,
through `working_copy.py`. `attempts.py` has the work before and after each attempt.
"""
