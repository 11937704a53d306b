"""Archives to deploy, and endpoints that no test leaves behind."""

import contextlib
import http.client
import io
import tarfile
import textwrap
from urllib.parse import urlsplit

import psutil

import stepscope
from stepscope.jobs import endpoints
from stepscope.jobs.endpoints.state import Endpoint

stepscope.compat.install()

from sagemaker.pytorch import PyTorchModel  # noqa: E402


def archive(path, members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            data = textwrap.dedent(content).encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return str(path)


@contextlib.contextmanager
def deployed(model_data, deploy=None, **model):
    predictor = PyTorchModel(model_data, "a-role", **model).deploy(1, "ml.m5.xlarge", **(deploy or {}))
    try:
        yield predictor
    finally:
        if predictor.endpoint_name in endpoints.names():
            predictor.delete_endpoint()


def processes_of(name):
    """The front comes first."""
    front = psutil.Process(Endpoint(name).stored().process.pid)
    return [front, *front.children(recursive=True)]


def connection_to(predictor):
    return contextlib.closing(http.client.HTTPConnection(urlsplit(predictor.url).netloc, timeout=60))


def send(predictor, body=None, headers=None, path="/invocations"):
    with connection_to(predictor) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read(), response.headers
