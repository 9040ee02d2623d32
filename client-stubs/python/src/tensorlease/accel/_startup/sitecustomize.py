"""Python imports this as it starts. It installs the accelerator, and then makes way."""

import importlib
import os
import sys

importlib.import_module("_tensorlease_hook").start()

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
this_module = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # The one that this has hidden, if there is one.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, this_module)
