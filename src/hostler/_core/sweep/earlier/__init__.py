"""`--from`: go on from an earlier sweep.

`inheriting.py` gives the new sweep the earlier one's arguments, options and spaces. `changes.py` finds what differs
all the same, and `trials.py` copies the finished trials, marked if they cannot be compared with the new ones.
"""
