"""The health port: `/live` and `/ready` for an orchestrator's probes, and `/metrics` for Prometheus.

The standard library's handler parses each request and writes its answer. The sockets stay on the event loop,
so that a slow client holds no thread, and has one deadline for its whole request.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BytesIO

import msgspec

from servicebus.errors import ConfigurationError
from servicebus.hosting.metrics import CONTENT_TYPE, Totals
from servicebus.hosting.supervisor import State, Supervisor, WorkerStatus

_REQUEST_SECONDS = 5.0


def answer(path: str, workers: Sequence[WorkerStatus]) -> tuple[HTTPStatus, object]:
    if path == "/live":
        # An outage or a dead worker leaves it live: restarting the whole service would mend neither.
        healthy = all(worker.state is not State.STUCK for worker in workers)
    elif path == "/ready":
        healthy = all(worker.state is State.READY for worker in workers)
    else:
        return HTTPStatus.NOT_FOUND, {"error": "Ask for /live, /ready or /metrics."}
    return HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE, {"ok": healthy, "workers": workers}


class _Exchange(BaseHTTPRequestHandler):
    """One request that has arrived, and the bytes of its answer."""

    protocol_version = "HTTP/1.1"

    def __init__(self, request: bytes) -> None:
        self.answer = BytesIO()
        self.rfile, self.wfile = BytesIO(request), self.answer
        self.raw_requestline = self.rfile.readline()

    def respond(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """The base class would write plain text among the log's JSON lines."""


def _drop_if_unread(transport: asyncio.WriteTransport) -> None:
    if transport.get_write_buffer_size():
        transport.abort()


async def serve_health(
    host: str, port: int, supervisor: Callable[[], Supervisor], totals: Totals
) -> asyncio.Server:
    async def route(path: str) -> tuple[HTTPStatus, str, bytes]:
        if path == "/metrics":
            await totals.refresh_gauges(supervisor().ask_for_gauges)
            states = (worker.state for worker in supervisor().workers())
            return HTTPStatus.OK, CONTENT_TYPE, totals.text(states, State, supervisor().stalled())
        status, value = answer(path, supervisor().workers())
        return status, "application/json", msgspec.json.encode(value) + b"\n"

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            exchange = _Exchange(await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_SECONDS))
            if exchange.parse_request():
                exchange.respond(*await route(exchange.path.partition("?")[0].rstrip("/")))
            writer.write(exchange.answer.getvalue())
            # Closing waits until all is written, which is for ever if the client does not read.
            if writer.transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(_REQUEST_SECONDS, _drop_if_unread, writer.transport)

    try:
        return await asyncio.start_server(respond, host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        raise ConfigurationError(
            f"Cannot serve health checks on {host}:{port}: {reason}. Change --health-port or --health-host."
        ) from None
