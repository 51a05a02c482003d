"""Typed messages and saga state become JSON, and back. Each class is compiled to a tree of shapes.

- Reading takes any spelling of a key or a value that has only one meaning. It never guesses.
- Writing refuses a value that does not fit its annotation.
- Saving state keeps the stored fields that its classes do not declare, since other code may own them.
"""

import builtins
from collections.abc import Mapping
from typing import Any, Generic, NoReturn, TypeVar, cast

from servicebus.errors import ConfigurationError, InvalidMessageError
from servicebus.messages import headers as h
from servicebus.messages import limits
from servicebus.messages.codec import details, document
from servicebus.messages.codec.compiler import Compiler, is_record, variables_in
from servicebus.messages.codec.records import Record
from servicebus.messages.codec.shape import Mismatch, Unsupported, Wrapper, fold_key, printable
from servicebus.messages.names import class_of, type_name

T = TypeVar("T")

_KEY = "correlation_id"
_STORED_KEY = "correlationId"
_BOOKKEEPING = "_saga"


class _Codec(Generic[T]):
    def __init__(self, cls: builtins.type[T], role: str, what: str, *, stored: bool) -> None:
        self.hint = cls
        """The class as it was named, which may be `Page[Item]`. `type` is then `Page`."""
        cls = class_of(cls)
        if not isinstance(cls, type):
            raise ConfigurationError(f"Cannot use {printable(repr(cls), 100)} as {role}: it is not a class.")
        compiler = Compiler(stored=stored)
        try:
            shape = compiler.shape(self.hint) if is_record(cls) else None
        except Unsupported as error:
            raise ConfigurationError(_explain("Cannot use", cls, error)) from None
        if not isinstance(shape, Record):
            raise ConfigurationError(
                f"Cannot use {cls.__name__} as {role}: "
                "make it a dataclass, a msgspec Struct or a pydantic model with named fields."
            )
        self._record, self._has_validators = shape, compiler.has_validators
        self._has_details = compiler.has_details
        self.type = cls
        self._what = f"{what} {cls.__name__}"

    # This is called from an `except`, which unlike a `with` costs a sound message nothing.
    def _refuse(self, failure: str, error: Mismatch | RecursionError) -> NoReturn:
        if isinstance(error, RecursionError):
            raise document.too_deep(self._what) from None
        raise InvalidMessageError(_explain(failure, self.type, error)) from error.__cause__


class MessageCodec(_Codec[T]):
    """Writes and reads the body of one type of message."""

    def __init__(self, cls: builtins.type[T]) -> None:
        super().__init__(cls, "a message", "Message", stored=False)
        self.name = type_name(cls)
        self.fields = tuple(field.name for field in self._record.fields)
        self.lacks_arguments = bool(variables_in(self.type))
        """Whether it is a generic model, whose wire name would be another if it had its types."""

    def encode(self, message: T, headers: dict[str, str] | None = None) -> str:
        """Give the body. If that leaves out details of the message, they are put in `headers`."""
        token = details.current.set({}) if self._has_details else None
        try:
            plain = self._record.write(message)
            body = document.render(plain, self._what, limits.BODY_BYTES)
            if token and headers is not None and (found := details.current.get()):
                if header := details.to_header(plain, body, self._what):
                    headers[h.DETAILS] = header
                else:
                    found.clear()  # It has to be valid as it will be read.
            if self._has_validators:
                self._record.read(plain)
        except (Mismatch, RecursionError) as error:
            # The bound of a type variable may not take what Page[Item](...) was built for.
            if (
                self.hint is self.type
                and class_of(hint := getattr(message, "__orig_class__", 0)) is self.type
            ):
                return message_codec(cast(Any, hint)).encode(message, headers)
            self._refuse("Cannot write", error)
        finally:
            if token:
                details.current.reset(token)
        return body.decode()

    def decode(self, body: bytes, headers: Mapping[str, Any] | None = None) -> T:
        header = headers.get(h.DETAILS) if self._has_details and headers else None
        token = details.current.set({}) if header else None
        try:
            plain = document.parse(body, self._what)
            message: T = self._record.read(details.from_header(plain, body, header) if token else plain)
        except (Mismatch, RecursionError) as error:
            if isinstance(error, Mismatch) and getattr(self.type, "_never_quoted", False):
                error.cause, error.__cause__ = "it does not have the expected form. Correct its sender", None
            self._refuse("Cannot read", error)
        finally:
            if token:
                details.current.reset(token)
        return message


class StateCodec(_Codec[T]):
    """Turns a saga's data into the fields of its stored document, and back."""

    def __init__(self, cls: builtins.type[T], *, holds_key: bool = True) -> None:
        """A process's data holds its saga's key, which is stored apart from the fields."""
        super().__init__(cls, "saga data" if holds_key else "saga state", "Saga state", stored=True)
        self._holds_key = holds_key
        self._saves_as_loaded = holds_key and hasattr(cls, "model_fields")
        """Whether what validators make of the state is stored. An index sees only what is stored."""
        if holds_key:
            _check_process_data(self.type, self._record)

    def load(self, fields: dict[str, Any], key: str | None = None) -> T:
        """Give a fresh object, which shares nothing mutable with `fields`."""
        token = details.current.set({}) if details.FIELD in fields else None
        try:
            fields = self._users_part(fields)
            return self._read(details.from_state(fields) if token else fields, key)
        except (Mismatch, RecursionError) as error:
            self._refuse("Cannot load", error)
        finally:
            if token:
                details.current.reset(token)

    def dump(self, data: T, previous: dict[str, Any]) -> dict[str, Any]:
        """Give plain JSON for `data`, plus the fields of `previous` that its classes do not declare."""
        earlier = previous.get(details.FIELD)
        token = details.current.set({}) if self._has_details or earlier is not None else None
        try:
            previous = self._users_part(previous)
            fields, key = self._write(data, previous if earlier is None else details.from_state(previous))
            if self._has_validators:
                loaded = self._read(fields, key)
                if self._saves_as_loaded and (changed := self._write(loaded, fields)[0]) != fields:
                    self._read(changed, key)
                    fields = changed
            if token and details.current.get():
                return details.to_state(fields, earlier, self._what)
        except (Mismatch, RecursionError) as error:
            self._refuse("Cannot save", error)
        finally:
            if token:
                details.current.reset(token)
        return fields

    def _write(self, data: T, previous: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        known = self._record.write(data)
        if self._has_validators and (found := details.current.get()):
            found.pop(id(known), None)  # Every field of the state itself counts as set.
        key = known.pop(_KEY) if self._holds_key else None
        fields: dict[str, Any] = self._record.keep_unknown(known, previous)
        document.render(fields, self._what, limits.STATE_BYTES)
        if (
            self._has_validators
            and self._holds_key
            and (taken := fields.keys() & {_STORED_KEY, _BOOKKEEPING})
        ):
            raise Mismatch("the stored record uses that name. Rename it").in_field(min(taken))
        return fields, key

    def _read(self, fields: dict[str, Any], key: str | None) -> T:
        if not self._holds_key:
            return cast(T, self._record.read(fields))
        return cast(T, self._record.read_with(fields, _KEY, key))

    def _users_part(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self._holds_key and (_BOOKKEEPING in fields or _STORED_KEY in fields):
            return {name: value for name, value in fields.items() if name not in (_BOOKKEEPING, _STORED_KEY)}
        return fields


_message_codecs: dict[type, MessageCodec[Any]] = {}


def message_codec(cls: type[T]) -> MessageCodec[T]:
    """Give the codec of a dataclass, msgspec Struct or pydantic model."""
    codec = _message_codecs.get(cls) if isinstance(class_of(cls), type) else None
    return codec or _message_codecs.setdefault(cls, MessageCodec(cls))


class _Key(Wrapper):
    def write(self, value: Any) -> str:
        return str(value)


def _check_process_data(cls: type, record: Record) -> None:
    for field in record.fields:
        if field.name == _BOOKKEEPING or (field.name != _KEY and fold_key(field.name) == fold_key(_KEY)):
            fault = "the stored record uses that name. Rename the field"
        elif field.required and field.name != _KEY:
            fault = "a new saga starts from defaults, and this field has none. Give it one"
        else:
            continue
        raise ConfigurationError(f"Cannot use {cls.__name__}.{field.name} in saga data: {fault}.")
    if (key := record.field_for(_KEY)) is None:
        raise ConfigurationError(f"Cannot use {cls.__name__} as saga data: derive it from ProcessData.")
    # The bus gives the key, as text, whatever type or default a class declares for it.
    key.required, key.shape = False, _Key(key.shape)
    record.define(record.fields)
    try:
        record.check_changeable_from_defaults(_KEY)
    except Mismatch as error:
        raise ConfigurationError(_explain("Cannot use", cls, error)) from error.__cause__


def _explain(failure: str, cls: type, error: Mismatch) -> str:
    return f"{failure} {cls.__name__}{printable(error.path, 200)}: {printable(error.cause, 400).rstrip('.')}."
