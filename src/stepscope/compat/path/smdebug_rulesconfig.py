"""For a child that `multiprocessing` spawns after `install()`: it inherits `sys.path`, but not the aliases."""

import sys
from importlib import import_module

from stepscope import compat

compat.install()
sys.modules[__name__] = import_module("stepscope.compat.smdebug_rulesconfig")
