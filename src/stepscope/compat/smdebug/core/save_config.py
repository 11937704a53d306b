"""At which steps tensors are saved."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from stepscope.compat.smdebug.core.modes import ModeKeys
from stepscope.compat.smdebug.exceptions import SMDebugTypeError, SMDebugValueError

FIELDS = ("save_interval", "save_steps", "start_step", "end_step")


class SaveConfigMode:
    """The listed steps, and also each multiple of the interval from the start up to the end."""

    def __init__(
        self,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: list[int] | None = None,
    ) -> None:
        self.save_interval = 500 if save_interval is None else _whole("save_interval", save_interval)
        self.start_step = 0 if start_step is None else _whole("start_step", start_step)
        self.end_step = None if end_step is None else _whole("end_step", end_step)
        self.save_steps = [] if save_steps is None else save_steps
        if not isinstance(self.save_steps, list) or not all(isinstance(step, int) for step in self.save_steps):
            raise SMDebugValueError(f"save_steps is {save_steps!r}, but must be a list of ints.")

    def should_save_step(self, step_num: int) -> bool:
        in_range = self.start_step <= step_num and (self.end_step is None or step_num < self.end_step)
        return (
            in_range and self.save_interval != 0 and not step_num % self.save_interval
        ) or step_num in self.save_steps

    def to_json_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any] | None, default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode | None:
        if params is None:
            return None
        if not isinstance(params, Mapping):
            raise SMDebugTypeError(f"a mode's schedule is {params!r}, but must be a dict or a SaveConfigMode.")
        given = {**(default_values or {}), **params}
        return cls(**{name: given.get(name) for name in FIELDS})

    def __eq__(self, other: object) -> bool:
        return self.to_json_dict() == other.to_json_dict() if isinstance(other, SaveConfigMode) else NotImplemented

    def __repr__(self) -> str:
        return f"SaveConfigMode({', '.join(f'{name}={getattr(self, name)}' for name in FIELDS)})"


class SaveConfig:
    """A schedule for each mode, which is tested against the step of that mode."""

    def __init__(
        self,
        mode_save_configs: Mapping[ModeKeys, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: list[int] | None = None,
    ) -> None:
        given = mode_save_configs
        if given is None:
            given = {mode: SaveConfigMode(save_interval, start_step, end_step, save_steps) for mode in ModeKeys}
        if not isinstance(given, Mapping) or not all(
            isinstance(mode, ModeKeys) and (each is None or isinstance(each, SaveConfigMode))
            for mode, each in given.items()
        ):
            raise SMDebugValueError(f"mode_save_configs is {given!r}, but must map modes to SaveConfigMode objects.")
        self.mode_save_configs = {mode: given.get(mode) for mode in ModeKeys}

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        found = self.mode_save_configs[mode]
        if found is None:
            raise SMDebugValueError(f"this SaveConfig has no schedule for {mode.name}. set_save_config() adds one.")
        return found

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode) -> None:
        if not isinstance(save_config_mode, SaveConfigMode):
            raise SMDebugValueError(f"the schedule is {save_config_mode!r}, but must be a SaveConfigMode.")
        self.mode_save_configs[mode] = save_config_mode

    def should_save_step(self, mode: ModeKeys, step_num: int) -> bool:
        return self.get_save_config(mode).should_save_step(step_num)

    def merge_default_save_config(self, default_save_config: SaveConfig) -> None:
        for mode, own in self.mode_save_configs.items():
            self.mode_save_configs[mode] = own or default_save_config.mode_save_configs[mode] or SaveConfigMode()

    def to_json_dict(self) -> dict[str, Any]:
        return {mode.name: each and each.to_json_dict() for mode, each in self.mode_save_configs.items()}

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any] | None, default_values: Mapping[str, Any] | None = None
    ) -> SaveConfig | None:
        """The keys are modes or their names, and the values schedules or their dicts."""
        if params is None:
            return None
        return cls(
            {
                ModeKeys.__members__.get(mode, mode): (
                    each if isinstance(each, SaveConfigMode) else SaveConfigMode.from_dict(each, default_values)
                )
                for mode, each in params.items()
            }
        )

    @classmethod
    def from_json(cls, json_str: str) -> SaveConfig | None:
        return cls.from_dict(json.loads(json_str))

    @classmethod
    def from_save_config_mode(cls, save_config_mode: SaveConfigMode) -> SaveConfig:
        return cls(dict.fromkeys(ModeKeys, save_config_mode))

    @classmethod
    def parse(cls, obj: object) -> SaveConfig:
        if isinstance(obj, SaveConfig):
            return obj
        if isinstance(obj, SaveConfigMode):
            return cls.from_save_config_mode(obj)
        if obj is not None and not isinstance(obj, dict):
            raise SMDebugTypeError(f"save_config is {obj!r}, but must be a SaveConfig, a SaveConfigMode or a dict.")
        return cls.from_dict(obj) or cls()

    def __eq__(self, other: object) -> bool:
        return self.mode_save_configs == other.mode_save_configs if isinstance(other, SaveConfig) else NotImplemented

    def __repr__(self) -> str:
        return f"SaveConfig({self.mode_save_configs})"


def _whole(name: str, value: int | str) -> int:
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise SMDebugValueError(f"{name} is {value!r}, but must be a whole number.") from None
