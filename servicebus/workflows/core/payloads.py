"""A payload is bytes under a contract. They are never encoded anew, and never quoted in an error."""

import base64
import re
from dataclasses import dataclass, field
from typing import Any, Final, Self, TypeVar, overload

import msgspec

from servicebus.workflows.core.errors import DefinitionError, WorkflowError
from servicebus.workflows.core.names import TEXT, identifier_fault

T = TypeVar("T")

LARGEST: Final = 64 * 1024
_JSON: Final = "application/json"
_MEDIA_TYPE: Final = re.compile(r"[a-z0-9!#$&^_.+\-]+/[a-z0-9!#$&^_.+\-]+")


@dataclass(frozen=True, slots=True)
class PayloadContract:
    """What a payload claims to be. Nothing is checked against the schema itself."""

    content_type: str = _JSON
    schema_id: str = ""

    def __post_init__(self) -> None:
        kind = self.content_type
        if not isinstance(kind, str) or len(kind) > 128 or not _MEDIA_TYPE.fullmatch(kind):
            raise DefinitionError(
                "payload_content_type",
                f"The content type {kind!r:.140} is not type/subtype. Write it in lower case, in at most 128 "
                "characters, with no parameters.",
            )
        if (kind, self.schema_id) != (_JSON, "") and (fault := identifier_fault(self.schema_id, 256, TEXT)):
            raise DefinitionError("payload_schema_id", f"The schema_id for {kind} {fault[1]}.")

    def __str__(self) -> str:
        return f"{self.content_type} {self.schema_id}".rstrip()


class Sealed(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A payload as it is sent and stored."""

    base64: str
    content_type: str = _JSON
    schema_id: str = ""

    def __repr__(self) -> str:
        return f"Sealed({self.content_type!r})"

    @classmethod
    def of(cls, value: object, contract: PayloadContract, what: str) -> Self:
        """Seal whatever `Payload.of` takes, if it has this contract."""
        payload = Payload.of(value)
        if payload.contract != contract:
            raise WorkflowError(
                "payload_contract_mismatch",
                f"{what} is {payload.contract}, and the definition says {contract}. Make them agree.",
            )
        return cls(base64.b64encode(payload.data).decode(), contract.content_type, contract.schema_id)

    def open(self) -> "Payload":
        try:
            data = base64.b64decode(self.base64, validate=True)
        except ValueError:
            raise WorkflowError("payload_malformed", "A payload is not base64. Correct its sender.") from None
        return Payload(data, PayloadContract(self.content_type, self.schema_id))


@dataclass(frozen=True, slots=True)
class Payload:
    data: bytes = field(repr=False)
    contract: PayloadContract = PayloadContract()

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise WorkflowError("payload_malformed", "A Payload takes bytes. For a value, use Payload.of.")
        if not isinstance(self.contract, PayloadContract):
            raise WorkflowError("payload_malformed", "A Payload's contract is no PayloadContract. Pass one.")
        if len(self.data) > LARGEST:
            raise WorkflowError(
                "payload_too_large",
                f"A payload has {len(self.data):,} bytes, and the limit is {LARGEST:,}. Refer to large data.",
            )
        if self.contract.content_type == _JSON:
            self.json()

    @classmethod
    def of(cls, value: object) -> Self:
        """Write a JSON value or a dataclass, with sorted keys. A `Payload` is taken as it is."""
        if isinstance(value, cls):
            return value
        if isinstance(value, bytes):
            return cls(value)
        try:
            return cls(msgspec.json.encode(value, order="sorted"))
        except (TypeError, ValueError, RecursionError):
            raise WorkflowError(
                "payload_malformed",
                f"This {type(value).__name__} cannot be written as JSON. Pass a dataclass or a Payload.",
            ) from None

    @overload
    def json(self) -> Any: ...
    @overload
    def json(self, as_type: type[T]) -> T: ...
    def json(self, as_type: Any = Any) -> Any:
        try:
            return msgspec.json.decode(self.data, type=as_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            # The library's own words can quote a value, so only the place is kept.
            _, found, place = str(error).rpartition(" - at `$")
            wanted = "JSON" if as_type is Any else getattr(as_type, "__name__", "the type asked for")
            where = f" at `${place}" if found else ""
            text = f"A payload is not valid {wanted}{where}. Correct its sender."
            raise WorkflowError("payload_malformed", text) from None
