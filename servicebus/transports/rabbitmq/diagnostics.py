"""This module finds out how queues were declared. Everything here runs on an I/O thread."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from amqp.exceptions import AccessRefused, PreconditionFailed

from servicebus.errors import QueueNotFoundError
from servicebus.ports.diagnostics import Examination, QueueFacts, Remark
from servicebus.ports.transport import ListedQueue
from servicebus.transports.rabbitmq import canary, delays, topology
from servicebus.transports.rabbitmq.connection import AmqpConnection
from servicebus.transports.rabbitmq.dialing import reason_of
from servicebus.transports.rabbitmq.settings import Settings

_DIFFERENCE = re.compile(r"inequivalent arg '([\w-]+)' .* but current is (?:none|(?:the value )?'([^']*)')")
_DEFAULT_LIMIT = 20
_AS_GOOD_AS_NONE = 1_000_000
_DROPS = {
    "x-message-ttl": "drops messages that have waited {} ms",
    "x-expires": "is deleted after {} ms without a consumer",
    "x-max-length": "drops its oldest messages beyond {}",
    "x-max-length-bytes": "drops its oldest messages beyond {} bytes",
}
_LIFT_THE_LIMIT = (
    "Give it a policy with delivery-limit -1 and add delivery_limit=lifted to the URL's options, "
    "or delete it when it is empty and let an endpoint with queue_type=quorum declare it."
)
_DECLARE_ANEW = (
    "No policy lifts a limit that it was declared with. Shovel its messages to another queue, delete it, "
    "and let an endpoint with queue_type=quorum declare it."
)
_RULE_OUT_A_LIMIT = (
    "Run `rabbitmqctl list_queues name type arguments effective_policy_definition`. If it is classic, or "
    "each delivery limit shown is -1 or in the millions, add delivery_limit=lifted to the URL's options."
)


def declaration(broker: AmqpConnection, queue: str, queue_type: str) -> dict[str, object] | None:
    """Find an existing queue's arguments and flags, or None if they cannot be had. Policies do not show.

    AMQP has no call for this, but a declaration that differs is refused with the first difference.
    """
    known: dict[str, object] = {"durable": True, "auto_delete": False, "x-queue-type": queue_type}
    known |= topology.arguments_for(broker, queue_type)
    for _ in range(20):
        arguments = {name: value for name, value in known.items() if name.startswith("x-")}
        try:
            broker.spare.queue_declare(
                queue, durable=known["durable"], auto_delete=known["auto_delete"], arguments=arguments
            )
        except AccessRefused:
            break
        except PreconditionFailed as refusal:
            if not (found := _DIFFERENCE.search(reason_of(refusal))):
                break
            name, value = found.groups()
            if value is None:
                known.pop(name, None)
            elif name == "x-queue-type" and value != "quorum":
                known.pop("x-delivery-limit", None)
            if value is not None:
                number = re.fullmatch(r"-?\d+", value)
                known[name] = int(value) if number else {"true": True, "false": False}.get(value, value)
        else:
            return known
    return None


def delivery_limit(
    broker: AmqpConnection, settings: Settings, queue: str, declared: Mapping[str, object] | None
) -> Remark | None:
    """The remark says why the queue drops, or may drop, a message that is returned too often."""
    lifted = settings.delivery_limit == "lifted"
    if declared is None:
        text = f"This user cannot see how {queue!r} was declared, and so whether it has a delivery limit."
        return None if lifted else Remark("note", text, _RULE_OUT_A_LIMIT)
    if declared.get("x-queue-type") != "quorum":
        return None
    default = _DEFAULT_LIMIT if broker.major_version >= 4 and not lifted else None
    limit = declared.get("x-delivery-limit", default)
    if isinstance(limit, int) and 0 <= limit < _AS_GOOD_AS_NONE:
        text = f"Quorum queue {queue!r} drops a message after {limit} redeliveries."
        return Remark("error", text, _DECLARE_ANEW if "x-delivery-limit" in declared else _LIFT_THE_LIMIT)
    # A policy's limit wins over a declaration that has none.
    text = f"A policy, which AMQP does not show, may give quorum queue {queue!r} a delivery limit."
    return None if lifted else Remark("warning", text, _RULE_OUT_A_LIMIT)


def examine(broker: AmqpConnection, settings: Settings, queues: Mapping[str, Collection[str]]) -> Examination:
    version = broker.connection.server_properties.get("version")
    found = Examination([Remark("ok", f"RabbitMQ {version} answers.")])
    classic = []
    for queue, types in queues.items():
        try:
            waiting, consumers = topology.counts(broker, queue)
        except QueueNotFoundError:
            continue
        missing = [name for name in types if not topology.has_exchange(broker, topology.exchange_of(name))]
        found.queues[queue] = QueueFacts(waiting, consumers, missing)
        declared = declaration(broker, queue, settings.queue_type)
        unread = queue == delays.UNDELIVERABLE and not waiting
        if not unread and (limit := delivery_limit(broker, settings, queue, declared)):
            found.remarks.append(limit)
        if declared is None:
            continue
        found.remarks += _risks(queue, declared)
        if declared.get("x-queue-type", "classic") == "classic":
            classic.append(repr(queue))
    if classic:
        text = f"Classic queues live on one node, and are away while it is: {', '.join(classic)}."
        advice = "In a cluster, add queue_type=quorum to the URL's options, and recreate them when empty."
        found.remarks.append(Remark("warning" if settings.queue_type == "quorum" else "note", text, advice))
    if finding := canary.FINDINGS.get(canary.look(broker)):
        found.remarks.append(finding)
    advice = (
        "Check them with rabbitmqctl list_policies, list_operator_policies and list_bindings. "
        "A max-length drops a queue's oldest messages unless its overflow is reject-publish."
    )
    found.remarks.append(Remark("note", "AMQP shows neither policies nor bindings.", advice))
    return found


def list_queues(broker: AmqpConnection, candidates: Collection[str]) -> list[ListedQueue]:
    """AMQP shows no bindings, and the delay queues are shared."""
    found = []
    for name in candidates:
        with suppress(QueueNotFoundError):
            waiting, consumers = topology.counts(broker, name)
            found.append(ListedQueue(name, None, waiting, None, consumers))
    return found


def _risks(queue: str, declared: Mapping[str, object]) -> list[Remark]:
    again = "Delete it when it is empty, and let its endpoint declare it."
    risks = []
    if not declared["durable"]:
        risks.append(Remark("error", f"Queue {queue!r} is not durable, so a restart loses it.", again))
    if declared["auto_delete"]:
        risks.append(Remark("error", f"Queue {queue!r} is deleted when its last consumer leaves.", again))
    refuses = str(declared.get("x-overflow")).startswith("reject-publish")
    for name, effect in _DROPS.items():
        if name in declared and not (refuses and name.startswith("x-max-length")):
            risks.append(
                Remark("warning", f"Queue {queue!r} {effect.format(declared[name])} ({name}).", again)
            )
    return risks
