"""For users' tests: the harness, and contract suites for their own stores and transports."""

from importlib import import_module
from typing import TYPE_CHECKING

from servicebus.operations.check import DeployReport, check_deploy
from servicebus.pipeline.poison import PoisonedMessage
from servicebus.testing.harness import Harness

__all__ = [
    "DeployReport",
    "FieldIndexContract",
    "Harness",
    "HousekeepingContract",
    "PoisonedMessage",
    "SagaListingContract",
    "SagaSearchContract",
    "SagaStoreContract",
    "TimeoutStoreContract",
    "TransportContract",
    "check_deploy",
]

if TYPE_CHECKING:
    from servicebus.testing.store_contract import (
        FieldIndexContract,
        HousekeepingContract,
        SagaListingContract,
        SagaSearchContract,
        SagaStoreContract,
        TimeoutStoreContract,
    )
    from servicebus.testing.transport_contract import TransportContract
else:

    def __getattr__(name: str) -> object:
        # Only the contracts need pytest.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("pytest").register_assert_rewrite(f"{__name__}.transport_contract")
        module = "transport_contract" if name == "TransportContract" else "store_contract"
        return getattr(import_module(f"{__name__}.{module}"), name)
