"""A generic pydantic model has its types in its wire name, so one built without them may go astray."""

from typing import Any

from servicebus.errors import InvalidMessageError
from servicebus.logs import get_logger
from servicebus.messages.codec import MessageCodec
from servicebus.messages.codec.compiler import variables_in
from servicebus.messages.lineage import descendants
from servicebus.messages.names import has_chosen_name

log = get_logger(__name__)


def check_unambiguous(codec: MessageCodec[Any], message: object, *, publish: bool, first: bool) -> None:
    """Refuse a bare `Page(...)` if its items would arrive untyped, or a publish might miss `Page[Item]`."""
    cls, name = codec.type, codec.name
    if not has_chosen_name(cls):
        typed = [it.__name__ for it in descendants(cls) if _origin(it) is cls and not variables_in(it)]
        if (publish and typed) or _loses_types(codec, message):
            example = typed[0] if len(typed) == 1 else f"{name}[YourType]"
            raise InvalidMessageError(
                f"This {name} was built without its type, so no handler of {example} would get it. "
                f'Write {example}(...). If its handlers take a bare {name}, put @message("{name}") on it.'
            )
    if publish and first:
        log.warning(
            "A generic model was published without its type, so it reaches only handlers of the bare class",
            message_type=codec.name,
        )


def _origin(model: Any) -> object:
    return model.__pydantic_generic_metadata__["origin"]


def _loses_types(codec: MessageCodec[Any], message: object) -> bool:
    headers: dict[str, str] = {}
    read = codec.decode(codec.encode(message, headers).encode(), headers)
    generic = [name for name, field in codec.type.model_fields.items() if variables_in(field.annotation)]
    return any(getattr(read, name) != getattr(message, name) for name in generic)
