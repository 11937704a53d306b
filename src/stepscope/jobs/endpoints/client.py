"""A request to an endpoint, by its name."""

from __future__ import annotations

import contextlib
import http.client

from stepscope.format.errors import StepscopeError, reason
from stepscope.jobs.endpoints.deployment import wait
from stepscope.jobs.endpoints.messages import Message
from stepscope.jobs.endpoints.state import HOST, Endpoint


def invoke(name: str, request: Message) -> Message:
    """Waits for an endpoint that is being created. The server keeps the time limits."""
    state = wait(name)  # Once its server is dead, another program may have the port.
    if not state.process.ran_here():
        raise StepscopeError(f"the endpoint {name} runs on {state.process.host}, and answers only there.")
    try:
        # Unlike urllib and requests, http.client knows no proxies.
        with contextlib.closing(http.client.HTTPConnection(HOST, state.port)) as connection:
            connection.request("POST", "/invocations", request.body, request.headers)
            response = connection.getresponse()
            return Message(response.read(), {key.lower(): text for key, text in response.getheaders()}, response.status)
    except (OSError, http.client.HTTPException) as error:
        log = Endpoint(name).log
        raise StepscopeError(f"the endpoint {name} did not answer ({reason(error)}). Its log is {log}") from None
