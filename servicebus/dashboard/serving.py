"""Serving the dashboard from the running event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from servicebus.bus import Bus
from servicebus.dashboard.app import Dashboard
from servicebus.dashboard.guard import is_loopback
from servicebus.dashboard.users import UserOf
from servicebus.errors import ConfigurationError


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The caller handles signals."""
        yield


@asynccontextmanager
async def serving(
    *buses: Bus,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    user: UserOf | None = None,
    allowed_hosts: Collection[str] = (),
    read_only: bool = False,
) -> AsyncIterator[str]:
    """Serve the dashboard, and give its URL, which ends in a slash. Port 0 is any that is free."""
    if token is None and not all(map(is_loopback, (host, *allowed_hosts))):
        raise ConfigurationError(
            "Other machines could use the dashboard at that address. Give it a token, with --token or "
            "SERVICEBUS_DASHBOARD_TOKEN, or leave it on 127.0.0.1."
        )
    name = f"[{host}]" if ":" in host else host
    app = Dashboard(*buses, token=token, user=user, allowed_hosts=[name, *allowed_hosts], read_only=read_only)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ConfigurationError(
            f"The dashboard cannot listen on {name}:{port}: {error.strerror}. Pass another --port or --host."
        ) from None
    # asyncio leaves this off for such a socket's connections, and each answer then waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
    )
    with listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{name}:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            app._api.feed.close()
            try:
                await running
            finally:
                await app.close()
