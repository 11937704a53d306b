"""The SDK's makers of names."""

from __future__ import annotations

import datetime
import secrets
import time


def unique_name_from_base(base: str, max_length: int = 63) -> str:
    suffix = f"-{int(time.time())}-{secrets.token_hex(2)}"
    return base[: max_length - len(suffix)] + suffix


def name_from_base(base: str, max_length: int = 63, short: bool = False) -> str:
    suffix = f"-{sagemaker_short_timestamp() if short else sagemaker_timestamp()}"
    return base[: max_length - len(suffix)] + suffix


def base_name_from_image(image: str) -> str:
    return image.rpartition("/")[2].partition("@")[0].partition(":")[0]


def sagemaker_timestamp() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d-%H-%M-%S-%f")[:-3]


def sagemaker_short_timestamp() -> str:
    return time.strftime("%y%m%d-%H%M")
