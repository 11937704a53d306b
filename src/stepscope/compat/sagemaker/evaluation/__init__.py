"""The rules of a training job. Run as a module, it evaluates those of one job. See `docs/sagemaker-rules.md`."""

from __future__ import annotations

from typing import Any

__all__ = ["check"]


def check(request: dict[str, Any]) -> None:
    """Raise `StepscopeError` unless every rule of a `create_training_job` request can be evaluated."""
    # Imported only now, since the rules bring pandas with them.
    from stepscope.compat.sagemaker.evaluation.checks import check_rules

    check_rules(request)
