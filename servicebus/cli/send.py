"""`servicebus send`."""

import asyncio
import os
import sys
import uuid
from pathlib import Path
from typing import Annotated

import typer

from servicebus.cli import printing
from servicebus.cli.options import BodyFile, JsonOption, grouped
from servicebus.cli.target import Where, refuse_memory
from servicebus.errors import UsageError
from servicebus.operations.sending import WrittenMessage, key_headers, send_as_written, send_through


@grouped
def send(
    target: Where,
    type_name: Annotated[str, typer.Argument(metavar="TYPE", help="The message type's wire name.")],
    body: Annotated[
        str | None, typer.Argument(metavar="[BODY]", help="A JSON object. Else --file, else standard input.")
    ] = None,
    file: BodyFile = None,
    to: Annotated[str | None, typer.Option(metavar="QUEUE", help="Send it to this queue.")] = None,
    publish: Annotated[bool, typer.Option("--publish", help="Publish it to every subscriber.")] = False,
    message_id: Annotated[
        str | None, typer.Option(metavar="ID", help="With a fixed id, a repeat does not change a saga twice.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option("--header", "-H", metavar="NAME=VALUE", help="Add a header.")
    ] = None,
    correlation_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key of the pure saga that it is for.")
    ] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="A pure saga applies one message with this key.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send or publish one message. With --bus it is checked against its class, and routed.

    Examples:
      servicebus send OrderPlaced '{"order_id": "A-17"}' --to orders
      servicebus send OrderPlaced --file order.json --bus shop.orders:bus
    """
    if to is not None and publish:
        raise UsageError("Give --to or --publish, not both.")
    if to is None and not publish and target.bus is None:
        raise UsageError("Say where the message goes: --to QUEUE, --publish, or --bus to use its routes.")
    message_id = str(uuid.uuid4()) if message_id is None else message_id
    headers = dict(map(_header, header or ())) | key_headers(correlation_key, idempotency_key)
    written = WrittenMessage(type_name, read_body(body, file), message_id, headers, to, publish)
    if target.bus:
        refuse_memory(target.bus.transport, "--transport")
        for warning in asyncio.run(send_through(target.bus, written)):
            printing.note(f"Warning: {warning}")
    else:
        asyncio.run(send_as_written(target.transport(), written))
    if as_json:
        printing.print_json({"message_id": message_id, "type": type_name, "to": to, "published": publish})
    else:
        where = f" to {to}" if to else ""
        printing.say(f"{'Published' if publish else 'Sent'} {type_name}{where} with id {message_id}")


def read_body(given: str | None, file: Path | None) -> bytes:
    if given is not None and file is not None:
        raise UsageError("Give the body or --file, not both.")
    if file is not None and str(file) != "-":
        try:
            return file.read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {file}: {error.strerror}. Check --file.") from None
    if given not in (None, "-"):
        return os.fsencode(given)
    if sys.stdin.isatty():
        printing.note("Type the JSON body, then Ctrl-D.")
    return sys.stdin.buffer.read()


def _header(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise UsageError(f"Header {text!r} has no value. Write it as NAME=VALUE.")
    return name.strip(), value
