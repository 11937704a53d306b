"""Brings a request's channels and checkpoints to each host. What is missing is refused before the job starts."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepscope.compat.sagemaker.container import Container, link
from stepscope.compat.sagemaker.stored_job import Request
from stepscope.format.errors import StepscopeError, reason
from stepscope.format.home import local_path
from stepscope.jobs import storage

_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,63}")


def arrange_channels(request: Request, containers: Sequence[Container]) -> dict[str, str]:
    """Returns the files that are still to be fetched, each with its URI."""
    downloads: dict[str, str] = {}
    for channel in request.get("InputDataConfig", []):
        name, source = channel["ChannelName"], channel["DataSource"]["S3DataSource"]
        mode = channel.get("InputMode", request["AlgorithmSpecification"]["TrainingInputMode"])
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise StepscopeError(f"{name!r} cannot name a channel. Use up to 64 letters, digits, '-', '_' and '.'.")
        if mode not in ("File", "FastFile"):
            raise StepscopeError(f"channel {name!r} has the input mode {mode!r}. Use 'File' or 'FastFile'.")
        uri, shards = str(source["S3Uri"]), source.get("S3DataDistributionType") == "ShardedByS3Key"
        folder = local_path(uri)
        in_place = (mode == "FastFile" or not uri.startswith("s3://")) and not shards
        if (
            in_place
            and source["S3DataType"] == "S3Prefix"
            and folder
            and next(storage.files_in(folder), folder) != folder
        ):
            for container in containers:
                link(container.channel(name), folder, container.root)
            continue
        members = sorted(_members(name, source).items())
        for number, container in enumerate(containers):
            container.channel(name).mkdir(parents=True)
            own = members[number :: len(containers)] if shards else members
            downloads |= {str(storage.inside(container.channel(name), key)): each for key, each in own}
    return downloads


def _members(name: str, source: dict[str, Any]) -> dict[str, str]:
    uri, kind = str(source["S3Uri"]), source["S3DataType"]
    if kind == "S3Prefix":
        members = storage.members(uri)
    elif kind == "ManifestFile":
        try:
            head, *keys = json.loads(storage.read(uri))
            members = {str(key): head["prefix"] + key for key in keys}
        except (ValueError, KeyError, TypeError) as error:
            raise StepscopeError(
                f'{uri} is no manifest ({reason(error)}). Write [{{"prefix": URI}}, KEY...].'
            ) from None
    else:
        raise StepscopeError(f"channel {name!r} has the data type {kind!r}. Use 'S3Prefix' or 'ManifestFile'.")
    if not members:
        raise StepscopeError(f"channel {name!r} is empty: nothing lies at {uri}. Check it, or upload the data first.")
    return members


def arrange_checkpoints(request: Request, containers: Sequence[Container]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns what is to be fetched before the script, and uploaded after it. A local bucket needs neither."""
    uri, downloads, uploads = request.get("CheckpointConfig", {}).get("S3Uri"), {}, {}
    first = containers[0]
    folder: Path | None = local_path(uri) if uri else None
    if not (folder is not None and link(first.checkpoints, folder, first.root)):
        first.checkpoints.mkdir(parents=True, exist_ok=True)
        if uri and folder != first.checkpoints:
            storage.check_reachable(uri)
            earlier = storage.members(uri.rstrip("/") + "/")
            downloads = {str(storage.inside(first.checkpoints, key)): each for key, each in earlier.items()}
            uploads = {uri: str(first.checkpoints)}
    for other in containers[1:]:
        link(other.checkpoints, first.checkpoints, other.root)
    return downloads, uploads
