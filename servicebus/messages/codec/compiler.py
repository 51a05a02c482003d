"""The compiler turns annotations into shapes."""

import dataclasses
import inspect
import typing
from collections import Counter, OrderedDict, abc, deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin
from uuid import UUID

import msgspec

from servicebus.messages.codec import scalars, times
from servicebus.messages.codec.containers import PLAIN, Anything, Array, Dictionary, FixedTuple
from servicebus.messages.codec.records import DictRecord, Field, Record, TupleRecord, pascal_case
from servicebus.messages.codec.shape import Shape, Unsupported, Wrapper
from servicebus.messages.codec.unions import Constrained, Nullable, OneOf, constraints

_SCALARS: dict[Any, Shape] = {
    str: scalars.Text(),
    bool: scalars.Boolean(),
    int: scalars.Integer(),
    float: scalars.Float(),
    UUID: scalars.Guid(),
    bytes: scalars.Binary(bytes),
    bytearray: scalars.Binary(bytearray),
    datetime: times.Moment(),
    date: times.Day(),
    time: times.TimeOfDay(),
    timedelta: times.Duration(),
    NoneType: Nullable(scalars.Choice(())),
}
_ARRAYS: dict[Any, type] = {
    **{kind: kind for kind in (list, tuple, set, frozenset, deque)},
    **dict.fromkeys([abc.Sequence, abc.MutableSequence, abc.Collection], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
}
_DICTIONARIES: dict[Any, type] = {
    **{kind: kind for kind in (dict, OrderedDict, Counter)},
    **dict.fromkeys([abc.Mapping, abc.MutableMapping], dict),
}
_PLAIN_TYPES = {*_SCALARS, Decimal, *_ARRAYS.values(), *_DICTIONARIES.values()}
_UNKNOWN_IN_STATE = Anything(
    advice="Give the generic class its type, as in Page[Item], or use a subclass: class Items(Page[Item])"
)
_QUALIFIERS = (typing.Final, typing.Required, typing.NotRequired)


def is_model(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields__")


def is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or issubclass(cls, msgspec.Struct) or is_model(cls)


class Compiler:
    """Makes the shapes for one class: in a message's form or, if `stored`, in that of a saga's state."""

    def __init__(self, *, stored: bool) -> None:
        self.stored = stored
        self.has_validators = False
        """Whether a class has checks of its own, which only building an instance can run."""
        self.has_details = False
        """Whether a value may have a zone, or fields that were not set."""
        self._named: dict[Any, Shape] = {}

    def shape(self, hint: Any, in_model: bool = False) -> Shape:
        origin, args = get_origin(hint) or hint, get_args(hint)
        shape_of = partial(self.shape, in_model=in_model)
        if hint is Any or hint is object:
            return PLAIN if self.stored else _ANY_IN_MESSAGE
        if origin is Annotated:
            rules = [] if in_model else list(constraints(args[1:]))  # A model checks its own.
            return Constrained(shape_of(args[0]), rules) if rules else shape_of(args[0])
        if origin in _QUALIFIERS:
            return shape_of(args[0] if args else Any)
        if origin is typing.Union or origin is UnionType:
            return self._union(args, in_model)
        if origin is Literal:
            options = [option for option in args if option is not None]
            choice = scalars.Choice(options, [(o.name, o) for o in options if isinstance(o, Enum)])
            return Nullable(choice) if None in args else choice
        if isinstance(hint, TypeVar):
            self.has_details |= not self.stored
            return (
                _UNKNOWN_IN_STATE if self.stored and not hint.__bound__ else shape_of(hint.__bound__ or Any)
            )
        if isinstance(hint, typing.NewType):
            return shape_of(hint.__supertype__)
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(hint, in_model)
        if isinstance(hint, str | typing.ForwardRef):
            raise Unsupported(f"{hint!r} cannot be resolved. Define it at the top level of its module")
        if not isinstance(origin, type):
            raise Unsupported(f"{hint!r} is not a type that JSON can carry")
        return self._class(hint, in_model)

    def _class(self, hint: Any, in_model: bool) -> Shape:
        cls, args = get_origin(hint) or hint, get_args(hint)
        shape_of = partial(self.shape, in_model=in_model)
        if cls in _SCALARS:
            self.has_details |= cls is datetime
            return _SCALARS[cls]
        if cls is Decimal:
            return scalars.Exact(as_text=self.stored)
        if issubclass(cls, Enum):
            return scalars.Enumeration(cls, bare_values=in_model)  # Pydantic's `use_enum_values`.
        if cls is tuple and args and args[-1] is not ...:
            return FixedTuple([shape_of(arg) for arg in args])
        if cls in _ARRAYS:
            return Array(shape_of(args[0] if args else Any), _ARRAYS[cls])
        if cls in _DICTIONARIES:
            key, item = (*args, int)[:2] if args else (Any, Any)  # A Counter names only its keys.
            return Dictionary(shape_of(str if key is Any else key), shape_of(item), _DICTIONARIES[cls])
        if is_record(cls) or _is_typed_dict(cls) or _is_named_tuple(cls):
            try:
                return self._named.get(hint) or (self._model(hint) if is_model(cls) else self._record(hint))
            except NameError as error:  # From Python 3.14, a class's annotations are evaluated on first use.
                raise Unsupported(
                    f"an annotation cannot be resolved ({error}). Define or import it"
                ) from None
        if in_model and not args:
            from servicebus.messages.codec import models

            return shape_of(models.STAND_INS[cls]) if cls in models.STAND_INS else models.Delegated(cls)
        if plain := next((base.__name__ for base in cls.__mro__ if base in _PLAIN_TYPES), None):
            raise Unsupported(
                f"{cls.__name__} is not a type that JSON can carry: it would come back as a plain {plain}. "
                f"Declare it as {plain}, or as a NewType of that"
            )
        raise Unsupported(
            f"{cls.__name__} is not a type that JSON can carry. Use a dataclass or a plain type"
        )

    def _union(self, args: tuple[Any, ...], in_model: bool) -> Shape:
        if Any in args:
            return self.shape(Any)
        members = [self.shape(arg, in_model) for arg in args if arg not in (NoneType, msgspec.UnsetType)]
        shape = members[0] if len(members) == 1 else OneOf(members, must_return_equal=self.stored)
        return Nullable(shape) if NoneType in args else shape

    def _alias(self, hint: Any, in_model: bool) -> Shape:
        if hint not in self._named:
            alias = get_origin(hint) or hint
            # The alias may name itself, so a placeholder stands for it until it is compiled.
            placeholder = self._named[hint] = Wrapper(Anything())
            placeholder.written_as = ()
            try:
                value = _substitute(
                    alias.__value__, dict(zip(alias.__type_params__, get_args(hint), strict=False))
                )
            except NameError as error:
                raise Unsupported(f"an annotation cannot be resolved ({error})") from None
            for _ in range(2):  # The second pass sees what kind of value the alias is.
                Wrapper.__init__(placeholder, self.shape(value, in_model))
        return self._named[hint]

    def _model(self, hint: Any) -> Shape:
        from servicebus.messages.codec import models

        self.has_validators = self.has_details = True
        cls = get_origin(hint) or hint
        # A model has its type variables filled in already, but a pydantic dataclass does not.
        bindings = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))

        def shape_of(annotation: Any) -> Shape:
            return self.shape(_substitute(annotation, bindings), in_model=True)

        if getattr(cls, "__pydantic_root_model__", False):
            return models.Root(cls, shape_of(cls.model_fields["root"].annotation))
        model = self._named[hint] = models.Model(cls)
        model.define(model.describe(shape_of, stored=self.stored))
        return model

    def _record(self, hint: Any) -> Record:
        cls = get_origin(hint) or hint
        kind = DictRecord if _is_typed_dict(cls) else TupleRecord if _is_named_tuple(cls) else Record
        record = self._named[hint] = kind(cls)
        self.has_validators |= hasattr(cls, "__post_init__")
        hints = _hints(cls, get_args(hint))
        if dataclasses.is_dataclass(cls):
            record.set_after_init = tuple(field.name for field in dataclasses.fields(cls) if not field.init)
        elif issubclass(cls, msgspec.Struct) and (config := cls.__struct_config__).tag is not None:
            record.tag = (str(config.tag_field), config.tag)
        fields = []
        for name, required, alias in _declared(cls, hints):
            annotation = hints.get(name, Any)
            try:
                shape = self.shape(annotation)
            except Unsupported as error:
                raise error.in_field(name) from None
            key = name if self.stored else alias or pascal_case(name)
            omissible = msgspec.UnsetType in get_args(annotation) or (kind is DictRecord and not required)
            fields.append(Field(name, shape, required, key, (alias,) if alias else (), omissible))
        record.define(fields)
        return record


_ANY_IN_MESSAGE = Anything(lru_cache(maxsize=256)(lambda cls: Compiler(stored=False).shape(cls)))


def _is_typed_dict(cls: type) -> bool:
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _declared(cls: Any, hints: dict[str, Any]) -> Iterator[tuple[str, bool, str | None]]:
    """Give each field's name, whether it is required, and its alias."""
    if _is_typed_dict(cls):
        for name, hint in hints.items():
            # `__required_keys__` is wrong about postponed annotations.
            by_default = name in cls.__required_keys__ and get_origin(hint) is not typing.NotRequired
            yield name, by_default or get_origin(hint) is typing.Required, None
    elif _is_named_tuple(cls):
        yield from ((name, name not in cls._field_defaults, None) for name in cls._fields)
    elif issubclass(cls, msgspec.Struct):
        # A new field shows whether the class has a `rename` rule, which also covers names it leaves alone.
        names = list(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        renames = any(name != alias for name, alias in names) and "a_b" not in _probe(cls)
        parameters = inspect.signature(cls).parameters
        for name, alias in names:
            required = parameters[name].default is inspect.Parameter.empty
            yield name, required, alias if renames or alias != name else None
    else:
        fields = {field.name: field for field in dataclasses.fields(cls)}
        for name, parameter in inspect.signature(cls).parameters.items():
            if name in hints and name not in fields and parameter.default is parameter.empty:
                raise Unsupported("an InitVar is not kept, so it needs a default").in_field(name)
        for name, field in fields.items():
            has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            yield name, field.init and not has_default, None


def _probe(cls: type) -> tuple[str, ...]:
    return msgspec.defstruct("Probe", [("a_b", int)], bases=(cls,), kw_only=True).__struct_encode_fields__


def _hints(cls: type, args: tuple[Any, ...]) -> dict[str, Any]:
    """Give the annotations of a class and its bases, resolved, with type variables filled in."""
    bindings = {cls: dict(zip(getattr(cls, "__parameters__", ()), args, strict=False))}
    for owner in cls.__mro__:
        for base in vars(owner).get("__orig_bases__", ()):
            given = (_substitute(arg, bindings.get(owner, {})) for arg in get_args(base))
            parameters = getattr(get_origin(base), "__parameters__", ())
            bindings.setdefault(get_origin(base), dict(zip(parameters, given, strict=False)))
    hints = {}
    for owner in reversed(cls.__mro__):
        nested = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
        scope = {
            owner.__name__: owner,
            **nested,
            **{p.__name__: p for p in vars(owner).get("__type_params__", ())},
        }
        for name, annotation in inspect.get_annotations(owner).items():
            if "ClassVar" in str(annotation).partition("[")[0]:
                continue
            # Each is resolved alone, so that an error can name the field.
            holder = type(
                "Holder", (), {"__annotations__": {name: annotation}, "__module__": owner.__module__}
            )
            try:
                hint = typing.get_type_hints(holder, localns=scope, include_extras=True)[name]
            except Exception as error:
                raise Unsupported(
                    f"its annotation cannot be resolved ({error}). "
                    "Define or import the type at the top level of the module"
                ).in_field(name) from None
            hints[name] = _substitute(hint, bindings.get(owner, {}))
    return hints


def _substitute(hint: Any, bindings: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bindings.get(hint, hint)
    if bindings and (parameters := variables_in(hint)):
        return hint[tuple(bindings.get(parameter, parameter) for parameter in parameters)]
    return hint


def variables_in(hint: Any) -> tuple[Any, ...]:
    if isinstance(hint, TypeVar):
        return (hint,)
    if get_origin(hint):
        return getattr(hint, "__parameters__", ())
    # Pydantic gives the class itself for Page[T], and keeps its variables in a place of its own.
    return tuple(getattr(hint, "__pydantic_generic_metadata__", {}).get("parameters", ()))
