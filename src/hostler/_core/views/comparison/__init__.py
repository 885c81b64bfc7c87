"""Groups of runs beside each other, for `hostler table`, `hostler plot` and the verdict of `hostler diff`.

`members.py` finds the runs, those that are missing too. `layout.py` chooses the rows, tasks and metrics, and `cells.py`
has their figures. `formats.py` writes those as a table, and `figure.py` draws the curves that `bands.py` averages.
"""
