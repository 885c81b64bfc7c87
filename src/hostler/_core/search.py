"""The former name of the `sweep` package. Pickles in run folders of format 1 import it, so it must stay."""

import sys
from importlib import import_module

sys.modules[f"{__name__}.journal"] = import_module("hostler._core.sweep.journal")
