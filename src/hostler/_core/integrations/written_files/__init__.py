"""Keeps copies of the files that a training has written with its latest checkpoint, and puts them back at a resume.

By then the set-up may have emptied its log, and a later fold or another run may have replaced its best weights. A file
that others may add to, such as a table of results, is put back only if that takes nothing of theirs away. Only the
chief does this.
"""
