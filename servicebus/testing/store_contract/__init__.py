"""What a store must do, as pytest classes.

Subclass a contract and give it a `store` fixture that yields an open, empty store:

    class TestMyStore(SagaStoreContract):
        @pytest_asyncio.fixture
        async def store(self):
            async with MyStore() as store:
                yield store
"""

import pytest

pytest.register_assert_rewrite(
    *(
        f"{__name__}.{module}"
        for module in ("fields", "housekeeping", "listing", "sagas", "search", "timeouts")
    )
)

from servicebus.testing.store_contract.fields import FieldIndexContract  # noqa: E402
from servicebus.testing.store_contract.housekeeping import HousekeepingContract  # noqa: E402
from servicebus.testing.store_contract.listing import SagaListingContract  # noqa: E402
from servicebus.testing.store_contract.sagas import SagaStoreContract  # noqa: E402
from servicebus.testing.store_contract.search import SagaSearchContract  # noqa: E402
from servicebus.testing.store_contract.timeouts import TimeoutStoreContract  # noqa: E402

__all__ = [
    "FieldIndexContract",
    "HousekeepingContract",
    "SagaListingContract",
    "SagaSearchContract",
    "SagaStoreContract",
    "TimeoutStoreContract",
]
