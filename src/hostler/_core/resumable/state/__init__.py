"""A program's state as a graph of objects: how it is captured, and how it is put back into a new process.

`parts.py` says what each kind of object consists of. `capturing.py` walks from the variables and makes a table of
nodes, and `restoring.py` writes that into the objects that the new process has made, as far as it has them.
"""
