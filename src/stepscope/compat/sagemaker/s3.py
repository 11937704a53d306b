"""`sagemaker.s3`: objects by their URI."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from stepscope.compat.sagemaker.session import Session, as_value_error
from stepscope.jobs import storage


def parse_s3_url(url: str) -> tuple[str, str]:
    if not url.startswith("s3://"):
        raise ValueError(f"{url} is no S3 URI. It must begin with s3://.")
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key.lstrip("/")


def s3_path_join(*args: str | None, with_end_slash: bool = False) -> str:
    scheme, separator, rest = "/".join(filter(None, args)).rpartition("://")
    path = "/".join(filter(None, rest.split("/")))
    return scheme + separator + path + "/" * (with_end_slash and bool(path))


class S3Uploader:
    @staticmethod
    def upload(local_path: str, desired_s3_uri: str, kms_key: Any = None, sagemaker_session: Any = None) -> str:
        return Session().upload_data(local_path, *parse_s3_url(desired_s3_uri))

    @staticmethod
    def upload_string_as_file_body(
        body: str, desired_s3_uri: str, kms_key: Any = None, sagemaker_session: Any = None
    ) -> str:
        return Session().upload_string_as_file_body(body, *parse_s3_url(desired_s3_uri))


class S3Downloader:
    @staticmethod
    def download(s3_uri: str, local_path: str, kms_key: Any = None, sagemaker_session: Any = None) -> list[str]:
        with as_value_error():
            return [str(file) for file in storage.download(s3_uri, Path(local_path))]

    @staticmethod
    def read_file(s3_uri: str, sagemaker_session: Any = None) -> str:
        return Session().read_s3_file(*parse_s3_url(s3_uri))

    @staticmethod
    def list(s3_uri: str, sagemaker_session: Any = None) -> Any:
        with as_value_error():
            return storage.find(s3_uri)
