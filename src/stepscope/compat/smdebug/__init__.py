"""The names of smdebug 1.0.34. Its hooks need only the standard library, NumPy and their framework."""

from stepscope.compat.smdebug.core.collection import CollectionKeys
from stepscope.compat.smdebug.core.modes import ModeKeys as modes
from stepscope.compat.smdebug.core.reduction_config import ReductionConfig
from stepscope.compat.smdebug.core.save_config import SaveConfig, SaveConfigMode

__version__ = "1.0.34"
__all__ = ["CollectionKeys", "ReductionConfig", "SaveConfig", "SaveConfigMode", "modes"]
