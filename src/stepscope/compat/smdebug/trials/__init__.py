"""Reading a run as smdebug's programs do."""

from stepscope.compat.smdebug.trials.trial import LocalTrial, S3Trial, Trial, create_trial

__all__ = ["LocalTrial", "S3Trial", "Trial", "create_trial"]
