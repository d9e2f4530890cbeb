"""`python -m cases MODULE FUNCTION` runs one case and reports what it returns."""

import importlib
import sys

from child import report

if __name__ == "__main__":
    module, function = sys.argv[1:]
    report(getattr(importlib.import_module(f"cases.{module}"), function)())
