"""Redis can tell whether the login may do all that a worker will, without running any of it."""

from collections.abc import Collection
from typing import Any, Final

import msgspec
from redis.exceptions import NoPermissionError

from servicebus.transports.redis.queues import Queues, bell_of

_SORTED_SET: Final = ("ZADD 0 id", "ZRANGE 0 0", "ZREM id")
_SET: Final = ("SADD id", "SREM id", "SMEMBERS")
_HOLDER: Final = "0" * 32

USES: Final = {
    "last-id": ("GET", "SET 0"),
    "queues": (*_SORTED_SET, "ZSCORE id"),
    "messages:{}": ("HSET id body", "HGET id", "HDEL id", "UNLINK"),
    "ready:{}": (*_SORTED_SET, "ZCARD", "ZREMRANGEBYRANK 0 0"),
    "delayed:{}": _SORTED_SET,
    "leases:{}": _SORTED_SET,
    "redelivered:{}": (*_SET, "SISMEMBER id"),
    "overdue:{}": _SET,
    f"held:{_HOLDER}": (*_SET, "EXISTS", "DEL"),
    f"turn:{_HOLDER}": ("GET", "SET 0", "DEL"),
}
"""`queues.lua` runs these commands on each key. The other words stand in for their arguments."""

_REFUSED: Final = """#!lua flags=no-writes,no-cluster
local refused = {}
for i, command in ipairs(ARGV) do
  if not redis.acl_check_cmd(unpack(cmsgpack.unpack(command))) then refused[#refused + 1] = i - 1 end
end
return refused"""


def check_rights(queues: Queues, endpoint: str, others: Collection[str]) -> None:
    commands = [["SCRIPT", "LOAD", ""], ["SUBSCRIBE", bell_of(endpoint)]]
    for key, uses in USES.items():
        for name in sorted({f"servicebus:{key.format(queue)}" for queue in (endpoint, *others)}):
            commands += ([command, name, *rest] for command, *rest in map(str.split, uses))
    refused: Any = queues.client.register_script(_REFUSED)(args=list(map(msgspec.msgpack.encode, commands)))
    if refused:
        shown = ", ".join(" ".join(commands[index][:2]) for index in refused[:3])
        more = f" and {len(refused) - 3} more" if len(refused) > 3 else ""
        raise NoPermissionError(f"a worker needs {shown}{more}")
