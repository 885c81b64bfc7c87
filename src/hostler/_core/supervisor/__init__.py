"""One run or trial inside its launcher: attempts, gangs, restarts and output."""
