"""This module checks whether a server is set up to keep what it has confirmed."""

from contextlib import suppress
from typing import Any

from redis import Redis
from redis.exceptions import ResponseError


def unsafe_settings(client: Redis) -> list[str]:
    """Each sentence names a way in which this server can lose a message."""
    # Hosted servers often forbid CONFIG, so INFO answers all that it can.
    info: Any = {}
    config: Any = {}
    with suppress(ResponseError):
        info = client.info()
    with suppress(ResponseError):
        config = client.config_get("*appendfsync*")

    found = []
    if info.get("aof_enabled") == 0:
        found.append("A restart loses messages. Set appendonly yes.")
    if config.get("appendfsync", "always") != "always":
        found.append("A crash can lose the latest messages. Set appendfsync always.")
    if config.get("no-appendfsync-on-rewrite") == "yes":
        found.append("A power cut during a rewrite loses messages. Set no-appendfsync-on-rewrite no.")
    # The volatile policies evict only keys that expire, and no key that holds a message does.
    if info.get("maxmemory") and info["maxmemory_policy"].startswith("allkeys"):
        found.append("Whole queues are evicted when memory is short. Set maxmemory-policy noeviction.")
    if info.get("connected_slaves"):
        found.append("A failover to a replica can lose the latest messages. Restart this primary instead.")
    if not (info and config):
        unknown = "appendfsync is always" if info else "appendonly, appendfsync and maxmemory-policy are safe"
        found.append(f"The server does not show its settings. Check by hand that {unknown}.")
    return found
