"""This module looks at the queues without the script, whose every call may tidy up."""

from collections.abc import Collection, Mapping
from typing import Any

from servicebus.ports.diagnostics import Examination, QueueFacts, Remark
from servicebus.ports.transport import ListedQueue
from servicebus.transports.redis.bell import count_consumers
from servicebus.transports.redis.queues import Queues
from servicebus.transports.redis.safety import unsafe_settings


def examine(queues: Queues, wanted: Mapping[str, Collection[str]]) -> Examination:
    client: Any = queues.client
    found = Examination([Remark("ok", "Redis answers.")])
    for sentences in unsafe_settings(client):
        text, _, advice = sentences.partition(". ")
        found.remarks.append(Remark("warning", f"{text}.", advice))
    if len(found.remarks) == 1:
        found.remarks.append(Remark("ok", "It syncs every write to disk, and evicts no queue."))
    if not queues.settings.ssl_cert_reqs:
        text = "The server's certificate is not checked, so another machine could pose as it."
        found.remarks.append(Remark("warning", text, "Remove ssl_cert_reqs from the URL, and set ca_file."))
    for queue, types in wanted.items():
        if client.zscore("servicebus:queues", queue) is not None:
            subscribed = client.smembers(f"servicebus:subscriptions:{queue}")
            consumers = count_consumers(queues, queue)
            missing = [name for name in types if name.encode() not in subscribed]
            found.queues[queue] = QueueFacts(client.zcard(f"servicebus:ready:{queue}"), consumers, missing)
    return found


def list_queues(queues: Queues) -> list[ListedQueue]:
    client: Any = queues.client
    seconds, microseconds = client.time()
    now, found = seconds * 1000 + microseconds // 1000, []
    for name in map(bytes.decode, client.zrangebyscore("servicebus:queues", "inf", "inf")):
        types = sorted(map(bytes.decode, client.smembers(f"servicebus:subscriptions:{name}")))
        delayed = client.zcount(f"servicebus:delayed:{name}", f"({now}", "inf")
        # What is due, and what a dead consumer holds, stays where it is until another consumer comes.
        waiting = client.zcard(f"servicebus:ready:{name}")
        waiting += client.zcount(f"servicebus:delayed:{name}", "-inf", now)
        for holder in client.zrangebyscore(f"servicebus:leases:{name}", "-inf", now):
            waiting += client.scard(b"servicebus:held:" + holder)
        found.append(ListedQueue(name, types, waiting, delayed, count_consumers(queues, name)))
    return found
