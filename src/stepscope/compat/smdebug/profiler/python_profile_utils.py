"""The places in a training at which a Python profile begins and ends."""

from enum import Enum, IntEnum


class PythonProfileModes(IntEnum):
    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4
    PRE_STEP_ZERO = 5
    POST_HOOK_CLOSE = 6


class StepPhase(Enum):
    START = "start"
    STEP_START = "stepstart"
    FORWARD_PASS_END = "forwardpassend"
    STEP_END = "stepend"
    END = "end"


def python_profile_mode_to_str(mode: PythonProfileModes) -> str:
    return PythonProfileModes(mode).name.lower().replace("_", "")
