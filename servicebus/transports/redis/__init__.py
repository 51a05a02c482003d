"""This package keeps durable queues in Redis.

kombu reads the URL and makes the connections. Its queues are not used, because they can lose a message: kombu
takes one with BRPOP and only then records it as unacknowledged, and its fanout forgets offline subscribers.
Here each change is one atomic run of `queues.lua`, and only an acknowledgement removes a message.
"""

from importlib.util import find_spec

from servicebus.errors import ConfigurationError

if not (find_spec("redis") and find_spec("packaging")):
    raise ConfigurationError(
        "The Redis transport needs the redis and packaging packages. Install servicebus with its `redis` "
        'extra, or run: pip install "redis>=6.1,<9" packaging'
    )

from servicebus.transports.redis.transport import RedisTransport

__all__ = ["RedisTransport"]
