"""`--notify` and `--on-end`: telling people and programs about a run or a sweep."""
