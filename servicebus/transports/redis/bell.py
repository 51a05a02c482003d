"""A queue's bell is a channel that announces messages. A consumer's thread sleeps until it rings."""

import threading
from contextlib import suppress
from typing import Any

from redis.exceptions import NoPermissionError, RedisError

from servicebus.transports.redis.queues import Queues, bell_of

_LISTEN_SECONDS = 0.25
"""A listener takes this long to leave when the server does not answer."""


def count_consumers(queues: Queues, queue: str) -> int | None:
    """The count is None if none is known here, but some do not say which database they use."""
    client: Any = queues.client
    bell, own = bell_of(queue).encode(), _presence(queues, queue).encode()
    present = [it for it in client.pubsub_channels(f"{bell_of('*')}@*") if it.rpartition(b"@")[0] == bell]
    counts = dict(client.pubsub_numsub(bell, *present))
    unplaced = counts.pop(bell) > sum(counts.values())
    return counts.get(own) or (None if unplaced else 0)


def _presence(queues: Queues, queue: str) -> str:
    """All of a server's databases share its channels, so the bell's own cannot tell whose a consumer is."""
    return f"{bell_of(queue)}@{queues.settings.database}"


class Bell:
    """The driver can wait only on its own socket, so a second thread listens, and sets `news`.

    While it listens, no other thread may use the subscription. After a failure both would reconnect it, and
    each would wait for an answer that the other had read.
    """

    def __init__(self, queues: Queues, queue: str, news: threading.Event) -> None:
        self._channels = bell_of(queue), _presence(queues, queue)
        self._client: Any = queues.client
        self._subscription: Any = queues.client.pubsub()
        self._listener: threading.Thread | None = None
        self._listening = False
        self._failure: Exception | None = None
        self._news = news
        self._rung = False
        self._for_messages = False

    def wait(self, seconds: float, *, for_messages: bool) -> None:
        if not self._listening:
            self.close()
            self._subscribe()
        self._for_messages = for_messages
        if self._failure is None and not (for_messages and self._rung):
            self._news.wait(seconds)
        self._for_messages = self._rung = False
        self._news.clear()
        if self._failure is not None:
            raise self._failure

    def give_up(self) -> None:
        """The listener leaves in its own time, and the next `wait` subscribes again."""
        self._listening = False

    def close(self) -> None:
        was_listening, self._listening = self._listening, False
        if self._listener is not None:
            if was_listening and self._failure is None:
                with suppress(RedisError, OSError):
                    self._client.publish(self._channels[0], "")  # It wakes the listener.
            self._listener.join()
        self._listener = self._failure = None
        self._subscription.reset()

    def _subscribe(self) -> None:
        bell, presence = self._channels
        self._subscription.subscribe(bell)
        self._subscription.get_message(timeout=_LISTEN_SECONDS)  # A refusal is raised here.
        # A user that may hear only the bell can do without being counted.
        with suppress(NoPermissionError):
            self._subscription.subscribe(presence)
            self._subscription.get_message(timeout=_LISTEN_SECONDS)
        self._news.set()  # Something may have been sent before the server was listened to.
        self._listening = True
        self._listener = threading.Thread(target=self._listen, name="servicebus-redis-bell", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        try:
            while self._listening:
                if self._subscription.get_message(timeout=_LISTEN_SECONDS) is not None:
                    self._rung = True
                    if self._for_messages:
                        self._news.set()
        except Exception as error:
            # Whatever the driver raises here, the remedy is to subscribe again.
            self._failure = error if isinstance(error, RedisError) else ConnectionError(error)
            self._news.set()
