"""A process that loads the model and answers one request at a time. It needs only the standard library."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

from stepscope.jobs.endpoints.messages import SIZES, Message, refusal

_OURS = (str(Path(__file__).parents[2]) + os.sep, os.path.dirname(import_module.__code__.co_filename), "<frozen ")


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The front asks where a worker hangs before it kills it.
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    with link, link.makefile("rb") as incoming, contextlib.suppress(ConnectionError):
        if (order := _receive(incoming)) is not None:
            _serve(link, incoming, *json.loads(order.body))


def _serve(link: socket.socket, incoming: BinaryIO, service: str, settings: dict[str, object]) -> None:
    try:
        answer = import_module(service).load(settings)
    except BaseException as error:
        _send(link, _failure(error))
        _receive(incoming)  # The front hangs up once it has read why.
        raise  # So that a hook records that its run failed.
    _send(link, Message(b"", {}, 200))
    while (request := _receive(incoming)) is not None:
        try:
            response = answer(request)
        except BaseException as error:  # Also a handler's sys.exit().
            response = _failure(error)
        _send(link, response)


def _failure(error: BaseException) -> Message:
    """The message first, and then the traceback from the user's first frame."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OURS):
        frames = frames.tb_next
    text = "".join(traceback.format_exception_only(type(error), error))
    if frames is not None or error.__cause__ is not None:
        text += "\n" + "".join(traceback.format_exception(type(error), error, frames))
    return refusal(500, text.strip())


def _receive(incoming: BinaryIO) -> Message | None:
    sizes = incoming.read(SIZES.size)
    if len(sizes) < SIZES.size:
        return None
    return Message.parse(*(incoming.read(size) for size in SIZES.unpack(sizes)))


def _send(link: socket.socket, message: Message) -> None:
    link.sendall(message.head())
    link.sendall(message.body)
