"""`python -m hostler` is the `hostler` command."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the user's folder first, where a file such as `random.py` could stand in for a module that we need.
    sys.path[:1] = [folder for folder in sys.path[:1] if folder != os.getcwd()]

    from hostler._core.cli.main import main

    main()
