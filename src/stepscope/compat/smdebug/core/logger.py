"""The logger that users' hooks and rules write to. Our own warnings go to stderr, as everywhere in stepscope."""

from __future__ import annotations

import functools
import logging
import os
import sys


@functools.cache
def get_logger(name: str = "smdebug") -> logging.Logger:
    logger = logging.getLogger(name)
    level = os.environ.get("SMDEBUG_LOG_LEVEL", "info").upper()
    known = logging.getLevelName(level)
    logger.setLevel(known if isinstance(known, int) else logging.CRITICAL + 1 if level == "OFF" else logging.INFO)
    path, context = os.environ.get("SMDEBUG_LOG_PATH"), os.environ.get("SMDEBUG_LOG_CONTEXT", "")
    for handler in (_Printer(), *([logging.FileHandler(path, delay=True)] if path else [])):
        handler.setFormatter(logging.Formatter(f"[%(asctime)s {context and context + ' '}%(levelname)s] %(message)s"))
        logger.addHandler(handler)
    logger.propagate = False
    return logger


class _Printer(logging.Handler):
    """Looks the stream up each time, since commands that print JSON redirect what a rule prints."""

    def emit(self, record: logging.LogRecord) -> None:
        together = os.environ.get("SMDEBUG_LOG_ALL_TO_STDOUT", "true").lower() != "false"
        print(self.format(record), file=sys.stdout if together or record.levelno < logging.ERROR else sys.stderr)
