"""Calls the functions of an inference script, in an endpoint's worker. It needs only NumPy, and Python 3.9."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from stepscope import compat
from stepscope.compat.sagemaker import payloads
from stepscope.compat.sagemaker.handler_context import Context
from stepscope.compat.smdebug.core import serving
from stepscope.jobs.endpoints.messages import Message, refusal

_ARGUMENTS = {
    "pre_model_fn": ("model_dir",),
    "model_fn": ("model_dir",),
    "model_warmup_fn": ("model_dir", "model"),
    "transform_fn": ("model", "body", "content_type", "accept"),
    "input_fn": ("body", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
}
_STAGES = ("input_fn", "predict_fn", "output_fn")


class Unsupported(Exception):
    """A default handler does not know the type of the body (415), or any that is accepted (406)."""

    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


def load(settings: dict[str, Any]) -> Callable[[Message], Message]:
    compat.install()
    serving.begin()
    return _Service(**settings).answer


class _Service:
    """`defaults` is a framework's module, with the handlers that a script may leave out."""

    def __init__(
        self, name: str, model_dir: str, code: str, entry_point: str | None, defaults: str, accept: str, worker: int
    ) -> None:
        framework = import_module(defaults)
        script = None if entry_point is None else _import_script(code, entry_point)
        own = {each: function for each in _ARGUMENTS if (function := getattr(script, each, None)) is not None}
        if "transform_fn" in own and (stages := [stage for stage in _STAGES if stage in own]):
            raise ValueError(f"{entry_point} has both transform_fn and {stages[0]}. Keep one of them.")
        handlers = {each: getattr(framework, each) for each in ("model_fn", *_STAGES)} | own
        self._accept = accept
        self._context = Context(name, model_dir, framework.gpu_of(worker))
        self._call = {each: _bound(each, function, self._context) for each, function in handlers.items()}
        if "pre_model_fn" in own:
            self._call["pre_model_fn"](model_dir)
        self._model = self._call["model_fn"](model_dir)
        if "model_warmup_fn" in own:
            self._call["model_warmup_fn"](model_dir, self._model)
        serving.end_request()

    def answer(self, request: Message) -> Message:
        try:
            return self._transform(request)
        except Unsupported as error:
            return refusal(error.status_code, str(error))
        except Exception as error:
            # The errors of the package sagemaker-inference choose their status.
            if "BaseInferenceToolkitError" not in (kind.__name__ for kind in type(error).__mro__):
                raise
            return refusal(int(vars(error)["status_code"]), f"{vars(error)['message']}\n\n{traceback.format_exc()}")
        finally:
            serving.end_request()

    def _transform(self, request: Message) -> Message:
        call, context = self._call, self._context
        context.begin(request.headers)
        content_type = request.headers.get("content-type") or "application/octet-stream"
        accept = self._accept if request.headers.get("accept", "") in ("", "*/*") else request.headers["accept"]
        body = request.body.decode() if content_type in (payloads.JSON, payloads.CSV) else request.body
        if "transform_fn" in call:
            result = call["transform_fn"](self._model, body, content_type, accept)
        else:
            result = call["output_fn"](call["predict_fn"](call["input_fn"](body, content_type), self._model), accept)
        if isinstance(result, tuple):
            if len(result) != 2 or not isinstance(result[1], str):
                raise TypeError("a handler that returns a tuple must return (body, content_type).")
            context.set_response_content_type(0, result[1])
            result = result[0]
        context.response_headers.setdefault("content-type", accept.partition(",")[0].strip())
        return Message(_as_bytes(result), context.response_headers, context.status)


def _import_script(code: str, entry_point: str) -> ModuleType:
    """By its path: it may be named like a module that is loaded already, and that one then keeps the name."""
    path = os.path.join(code, entry_point)
    sys.path[:0] = dict.fromkeys([code, os.path.dirname(path), os.path.join(code, "lib")])
    sys.argv = [path]
    name = os.path.splitext(entry_point)[0].replace("/", ".")
    spec = spec_from_file_location("entry_point" if name in sys.modules else name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = script = module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def _bound(name: str, function: Callable[..., Any], context: Context) -> Callable[..., Any]:
    """A further parameter gets the context, unless it has a default and another name."""
    usual, signature = _ARGUMENTS[name], inspect.signature(function)
    further = list(signature.parameters.values())[len(usual) :]
    asks = [each.name for each in further[:1] if each.name in ("context", "ctx")]
    for arguments, named in (((), dict.fromkeys(asks, context)), ((context,), {})):
        try:
            signature.bind(*usual, *arguments, **named)
        except TypeError:
            continue
        return lambda *given: function(*given, *arguments, **named)
    raise TypeError(f"{name}{signature} must take ({', '.join(usual)}), and may take a context after them.")


def _as_bytes(result: object) -> bytes:
    if isinstance(result, (bytes, bytearray, memoryview)):
        return bytes(result)
    return (result if isinstance(result, str) else payloads.to_json(result)).encode()
