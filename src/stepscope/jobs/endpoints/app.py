"""The two routes, and what is refused before it reaches a worker."""

from __future__ import annotations

import time

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stepscope.jobs.endpoints.messages import Message, refusal
from stepscope.jobs.endpoints.pool import Pool, log
from stepscope.jobs.endpoints.state import HOST


def application(pool: Pool, largest_bytes: int) -> Starlette:
    async def ping(request: Request) -> Response:
        return JSONResponse({"status": "Healthy"}) if pool.is_ready else JSONResponse({"status": "Unhealthy"}, 503)

    async def invocations(request: Request) -> Response:
        started = time.perf_counter()
        answer = await _answer(request, pool, largest_bytes)
        why = f": {answer.body.decode(errors='replace')}" if answer.status >= 400 else ""
        log.info("POST /invocations %d in %.1f ms%s", answer.status, (time.perf_counter() - started) * 1e3, why)
        return Response(answer.body, answer.status, answer.headers)

    return Starlette(
        routes=[Route("/ping", ping, methods=["GET", "POST"]), Route("/invocations", invocations, methods=["POST"])],
        # A web page can point a name of its own at this machine.
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"], www_redirect=False)],
    )


async def _answer(request: Request, pool: Pool, largest_bytes: int) -> Message:
    if "origin" in request.headers:  # A page may also post to our own address. Browsers then say where it is from.
        return refusal(403, "a web page may not call this endpoint. Send the request from a program.")
    too_large = refusal(413, f"the body is larger than {largest_bytes:,} bytes. Send less in one request.")
    if int(request.headers.get("content-length", 0)) > largest_bytes:
        return too_large
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > largest_bytes:
                return too_large
    except ClientDisconnect:
        return refusal(400, "the client left before it had sent the body.")
    return await pool.answer(Message(bytes(body), dict(request.headers)))
