"""Pydantic models. This module is imported only when a class is one."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime
from enum import Enum
from typing import Any, get_args

import pydantic
from pydantic.fields import FieldInfo

from servicebus.messages.codec import details
from servicebus.messages.codec.containers import PLAIN
from servicebus.messages.codec.records import Field, Record, pascal_case, rejected
from servicebus.messages.codec.shape import Mismatch, Shape, Unsupported, Wrapper
from servicebus.messages.codec.unions import Lenient

STAND_INS: dict[Any, type] = {
    **dict.fromkeys([pydantic.AwareDatetime, pydantic.NaiveDatetime], datetime),
    **dict.fromkeys([pydantic.PastDatetime, pydantic.FutureDatetime], datetime),
    **dict.fromkeys([pydantic.PastDate, pydantic.FutureDate], date),
}
_EARLY_VALIDATORS = (pydantic.BeforeValidator, pydantic.WrapValidator, pydantic.PlainValidator)
_SERIALIZERS = (pydantic.PlainSerializer, pydantic.WrapSerializer)
_ENCODINGS = (pydantic.EncodedBytes, pydantic.EncodedStr, pydantic.Json)


class Model(Record):
    """Values are normalised by their shapes, and then pydantic has the last word."""

    cls: Any

    def describe(self, shape_of: Callable[[Any], Shape], *, stored: bool) -> Iterator[Field]:
        try:
            if rebuild := getattr(self.cls, "model_rebuild", None):
                rebuild()
        except NameError as error:
            fields = self.cls.__pydantic_fields__
            name = next((name for name in fields if str(error.name) in repr(fields[name].annotation)), None)
            fault = Unsupported(f"{error.name} cannot be resolved. Define it at the top level of its module")
            raise fault.in_field(name) if name else fault from None
        decorators = self.cls.__pydantic_decorators__
        if decorators.model_serializers:
            raise Unsupported("a model_serializer hides the fields. Use field serializers")
        self.sees_all_keys = any(d.info.mode != "after" for d in decorators.model_validators.values())
        config = getattr(self.cls, "model_config", None) or getattr(self.cls, "__pydantic_config__", {})
        self.keeps_extras = config.get("extra") == "allow"
        self.frozen = bool(config.get("frozen"))
        self.stored = stored
        self.is_dataclass = not issubclass(self.cls, pydantic.BaseModel)
        if stored and self.is_dataclass:
            self.set_after_init = tuple(it.name for it in dataclasses.fields(self.cls) if not it.init)
        self.arguments: dict[str, str] = {}
        self.serialized: set[str] = set()
        self.excluded: set[str] = set()
        self.names = set(self.cls.__pydantic_fields__)
        self.defaults: dict[str, Any] = {}
        for name, info in self.cls.__pydantic_fields__.items():
            try:
                aliases = _aliases(info)
                shape = self._shape(name, info, shape_of)
            except Unsupported as error:
                raise error.in_field(name) from None
            if isinstance(shape, Serialized):
                self.serialized.add(name)
            if not info.is_required() and info.default_factory is None:
                self.defaults[name] = info.default
            if info.exclude and not stored:
                self.excluded.add(name)
            self.arguments[name] = aliases[0] if aliases and config.get("validate_by_alias", True) else name
            yield Field(
                name,
                shape,
                required=info.is_required() and not self.sees_all_keys,
                key=name if stored else info.serialization_alias or pascal_case(name),
                aliases=(*aliases, info.serialization_alias or name),
                omissible=name in self.excluded,
            )

    def _shape(self, name: str, info: FieldInfo, shape_of: Callable[[Any], Shape]) -> Shape:
        decorators = self.cls.__pydantic_decorators__
        parts = (info.annotation, *info.metadata)
        if _mentions(parts, pydantic.ImportString):
            raise Unsupported("a message may not name something to import. Use an enum")
        if _mentions(parts, _ENCODINGS):
            return Serialized(PLAIN)
        if _mentions(parts, _SERIALIZERS) or _cover(decorators.field_serializers.values(), name):
            try:
                return Serialized(shape_of(info.annotation))
            except Unsupported:
                return Serialized(PLAIN)
        shape = shape_of(info.annotation)
        early = (d for d in decorators.field_validators.values() if d.info.mode != "after")
        lenient = self.sees_all_keys or _cover(early, name) or _mentions(parts, _EARLY_VALIDATORS)
        return Lenient(shape) if lenient else shape

    def read(self, value: Any) -> Any:
        validate = self.cls.__pydantic_validator__.validate_python
        if self.sees_all_keys and type(value) is not dict:
            return _validate(self.cls, validate, PLAIN.read(value))
        found = self.read_fields(value)
        if self.is_dataclass or not (keys := details.detail_of(value)):
            return self._build(validate, found, value)
        unset = {field.name for key in keys if (field := self.field_for(key))}
        # Validators see the model as its sender built it. A default that the sender made has to be given.
        for name in unset & found.keys() & self.defaults.keys():
            if _is_same(found[name], self.defaults[name]):
                del found[name]
        instance = self._build(validate, found, value)
        if isinstance(instance, pydantic.BaseModel):
            instance.model_fields_set.difference_update(unset)
        return instance

    def read_with(self, value: Any, name: str, given: Any) -> Any:
        # The validator of a pydantic dataclass would build that class, and never a subclass of it.
        found = self.read_fields(value) | {name: given}
        instance = self._build(lambda arguments: self.cls(**arguments), found, value)
        # A rule for all text, such as `str_to_lower`, must not make it another.
        if str(getattr(instance, name)) != given:
            object.__setattr__(instance, name, given)
        return instance

    def _build(self, validate: Callable[[Any], Any], found: dict[str, Any], value: dict[str, Any]) -> Any:
        later = {name: found.pop(name) for name in self.set_after_init if name in found}
        arguments = {self.arguments[name]: item for name, item in found.items()}
        unknown = {}
        if self.sees_all_keys or self.keeps_extras:
            unknown = {key: PLAIN.read(item) for key, item in value.items() if not self.field_for(key)}
        try:
            instance = _validate(self.cls, validate, arguments | unknown)
        except Mismatch as error:
            # Newer code may have stored a field that this model forbids. It is kept out of the model's sight.
            if not (self.stored and (forbidden := _forbidden_keys(error) & unknown.keys())):
                raise
            rest = {key: item for key, item in value.items() if key not in forbidden}
            return self._build(validate, found | self.read_fields(rest), rest)
        for name, item in later.items():
            object.__setattr__(instance, name, item)
        return instance

    def check_changeable_from_defaults(self, given: str) -> None:
        # The first release ran one that only inherits its fields, if no handler changed it.
        if self.frozen and inspect.get_annotations(self.cls):
            raise Mismatch("it is frozen, and a process's handlers change their data in place. Remove frozen")
        if self.is_dataclass:
            return
        try:
            self.read({})
        except Mismatch as error:
            if error.path not in (f".{given}", f".{self.arguments[given]}"):
                error.cause = f"a new saga starts from defaults, and it refuses them ({error.cause})"
                raise

    def write(self, value: Any) -> dict[str, Any]:
        if self.serialized or self.excluded:
            self.check_class(value)
            custom = _dump(
                self.cls, self.cls.__pydantic_serializer__.to_python, value, include=self.serialized
            )
            plain = {f.name: getattr(value, f.name) for f in self.fields if f.name not in self.excluded}
            result = self.write_fields(plain | custom, dict.get)
        else:
            result = super().write(value)
        if self.keeps_extras:
            result |= PLAIN.write(getattr(value, "__pydantic_extra__", None) or {})
        if not (self.is_dataclass or self.names <= (given := value.__pydantic_fields_set__)):
            details.attach(result, tuple([field.key for field in self.fields if field.name not in given]))
        return result

    def keep_unknown(self, new: Any, old: Any) -> Any:
        # The handler saw the extras, and may have changed them. A dataclass does not give them back.
        if self.keeps_extras and not self.is_dataclass and type(old) is dict:
            old = {key: item for key, item in old.items() if self.field_for(key)}
        merged = super().keep_unknown(new, old)
        if merged is not new and (unset := details.detail_of(new)):
            details.attach(merged, unset)
        return merged

    def check_class(self, value: Any) -> None:
        generic = getattr(self.cls, "__pydantic_generic_metadata__", {}).get("origin")
        if type(value) is not generic:
            super().check_class(value)


class Root(Wrapper):
    """A RootModel, which is written as its one value."""

    def __init__(self, cls: Any, inner: Shape) -> None:
        super().__init__(inner)
        self.cls = cls

    def read(self, value: Any) -> Any:
        return _validate(self.cls, self.cls.model_validate, self.inner.read(value))

    def write(self, value: Any) -> Any:
        if not isinstance(value, self.cls):
            raise self.wrong_type(value)
        return self.inner.write(value.root)


class Serialized(Lenient):
    """A field that its own serializer has already turned into JSON."""

    def write(self, value: Any) -> Any:
        return PLAIN.write(value)

    def keep_unknown(self, new: Any, old: Any) -> Any:
        return new


class Delegated(Shape):
    """A type that only pydantic knows, such as a URL."""

    def __init__(self, cls: type) -> None:
        if issubclass(cls, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
            raise Unsupported("a secret would be written as asterisks. Use str, or add a field serializer")
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(cls)
        except pydantic.PydanticUserError:
            raise Unsupported(f"{cls.__name__} has no JSON form. Add a field serializer") from None
        self.cls = cls
        self.expected = f"a {cls.__name__}"

    def read(self, value: Any) -> Any:
        return _validate(self.cls, self.adapter.validate_python, PLAIN.read(value))

    def write(self, value: Any) -> Any:
        return PLAIN.write(_dump(self.cls, self.adapter.dump_python, value))


def _is_same(value: Any, default: Any) -> bool:
    """Equal is not enough: 1.50 equals 1.5, and equal times and models may differ in their details."""
    plain = value is None or isinstance(value, str | int | Enum) or value in ([], {}, ())
    return plain and type(value) is type(default) and value == default


def _mentions(parts: Iterable[Any], kinds: Any) -> bool:
    """Whether an annotation holds one of pydantic's markers, at any depth."""
    return any(
        issubclass(part if isinstance(part, type) else type(part), kinds) or _mentions(get_args(part), kinds)
        for part in parts
    )


def _cover(decorators: Iterable[Any], name: str) -> bool:
    return any(name in d.info.fields or "*" in d.info.fields for d in decorators)


def _aliases(info: FieldInfo) -> list[str]:
    alias = info.validation_alias
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias] if alias else []
    names = [choice for choice in choices if isinstance(choice, str)]
    if len(names) != len(choices):
        raise Unsupported("an AliasPath cannot be written. Use a nested model")
    return names


def _validate(cls: type, validate: Callable[[Any], Any], value: Any) -> Any:
    try:
        return validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        mismatch = Mismatch(first["msg"])
        for step in reversed(first["loc"]):
            mismatch = mismatch.at(step) if isinstance(step, int) else mismatch.in_field(step)
        raise mismatch from error
    except Exception as error:
        raise rejected(cls, error) from error


def _forbidden_keys(error: Mismatch) -> set[int | str]:
    errors = error.__cause__.errors() if isinstance(error.__cause__, pydantic.ValidationError) else []
    return {it["loc"][0] for it in errors if it["type"] in ("extra_forbidden", "unexpected_keyword_argument")}


def _dump(cls: type, dump: Callable[..., Any], value: Any, **options: Any) -> Any:
    try:
        return dump(value, mode="json", by_alias=False, round_trip=True, warnings="error", **options)
    except Exception as error:
        raise rejected(cls, error) from error
