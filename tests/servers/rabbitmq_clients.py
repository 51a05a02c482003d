"""Ways to look at a private RabbitMQ, and to come between it and a client."""

import asyncio
import contextlib
import select
import socket
import threading
from urllib.parse import urlsplit

import kombu


@contextlib.contextmanager
def plain_channel(url):
    """Another program's channel, with confirms."""
    with kombu.Connection(url, transport_options={"confirm_publish": True}) as connection:
        channel = connection.channel()
        channel.auto_decode = False
        yield channel


@contextlib.asynccontextmanager
async def consuming(connection, queue, prefetch=10):
    """The consumer, with `await consumer.next()` for its deliveries and `unread` for those waiting."""
    unread = asyncio.Queue()
    async with connection.consume(queue, unread.put_nowait, prefetch=prefetch) as consumer:
        consumer.unread = unread
        consumer.next = lambda: asyncio.wait_for(unread.get(), 30)
        yield consumer


class Relay:
    """A loopback port that leads to a server, over a network that can be cut or silenced."""

    def __init__(self, url):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = urlsplit(url).port
        self.url = url.replace(f":{self._target}", f":{self._listener.getsockname()[1]}")
        self.connections = 0
        self._peers = {}
        self._silent = set()
        self._dead = set()
        self._partitioned = False
        self._lock = threading.Lock()
        self._done = False
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done = True
        self._thread.join()
        for end in (self._listener, *self._peers, *self._dead):
            end.close()

    def cut(self):
        with self._lock:
            for end in self._peers:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The connections that are open now lose whatever is sent on them."""
        with self._lock:
            self._silent.update(self._peers)

    def partition(self):
        """Until `heal`, nothing passes. Every connection that it touches is dead for good, and neither
        end hears that the other has closed."""
        with self._lock:
            self._partitioned = True
            self._dead.update(self._peers)

    def heal(self):
        """New connections work again."""
        with self._lock:
            self._partitioned = False

    def _work(self):
        while not self._done:
            ready, _, _ = select.select([self._listener, *self._peers], [], [], 0.05)
            with self._lock:
                for end in ready:
                    if end is self._listener:
                        self._accept()
                    elif end in self._peers:
                        self._forward(end)

    def _accept(self):
        near = self._listener.accept()[0]
        if self._partitioned:
            self._dead.add(near)
            return
        try:
            far = socket.create_connection(("127.0.0.1", self._target))
        except OSError:  # The server is down.
            near.close()
            return
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers.update({near: far, far: near})
        self.connections += 1

    def _forward(self, end):
        with contextlib.suppress(OSError):
            if data := end.recv(65536):
                if end not in self._silent and end not in self._dead:
                    self._peers[end].sendall(data)
                return
        if end in self._dead:
            del self._peers[end]
            self._dead.remove(end)
            end.close()
            return
        other = self._peers.pop(end)
        del self._peers[other]
        end.close()
        other.close()
