"""What is to be done when a rule fires."""

from __future__ import annotations

import re

_PREFIX = r"[A-Za-z0-9-]+"
_ADDRESS = r"[\w.!#$%&'*+/=?^`{|}~-]+@[\w-]+(?:\.[\w-]+)+"
_PHONE = r"\+[0-9]{1,15}"


def _checked(key: str, value: object, pattern: str, wanted: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string!")
    if not re.fullmatch(pattern, value):
        raise ValueError(f"{key} is {value!r}, but must be {wanted}.")
    return value


class Action:
    def __init__(self, **action_parameters: str | None) -> None:
        given = {key: value for key, value in action_parameters.items() if value is not None}
        self.action_parameters = {**given, "name": type(self).__name__.lower()}

    def update_training_job_prefix_if_not_specified(self, training_job_name: str) -> None:
        """Called with the name of each job that the rule is given to."""

    def serialize(self) -> str:
        """JSON with a backslash before each quote, as the service takes it."""
        return "{" + ", ".join(rf"\"{key}\": \"{value}\"" for key, value in self.action_parameters.items()) + "}"


class StopTraining(Action):
    """Stop the one running job whose name begins with the prefix. By default that is the rule's own job."""

    def __init__(self, training_job_prefix: str | None = None) -> None:
        self.use_default_training_job_prefix = training_job_prefix is None
        if training_job_prefix is not None:
            wanted = "the start of a job's name: letters, digits and hyphens"
            _checked("training_job_prefix", training_job_prefix, _PREFIX, wanted)
        super().__init__(training_job_prefix=training_job_prefix)

    def update_training_job_prefix_if_not_specified(self, training_job_name: str) -> None:
        if self.use_default_training_job_prefix:
            self.action_parameters["training_job_prefix"] = training_job_name


class Email(Action):
    def __init__(self, email_address: str) -> None:
        wanted = "an address, such as name@example.com"
        super().__init__(endpoint=_checked("email_address", email_address, _ADDRESS, wanted))


class SMS(Action):
    def __init__(self, phone_number: str) -> None:
        super().__init__(endpoint=_checked("phone_number", phone_number, _PHONE, "a + and up to 15 digits"))


class ActionList:
    def __init__(self, *actions: Action) -> None:
        if not all(isinstance(action, Action) for action in actions):
            raise TypeError("actions must be list of Action objects!")
        self.actions = actions

    def update_training_job_prefix_if_not_specified(self, training_job_name: str) -> None:
        for action in self.actions:
            action.update_training_job_prefix_if_not_specified(training_job_name)

    def serialize(self) -> str:
        return f"[{', '.join(action.serialize() for action in self.actions)}]"


def is_valid_action_object(actions: object) -> bool:
    return isinstance(actions, (Action, ActionList))
