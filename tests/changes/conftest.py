from tests.field.conftest import addresses, site, sqlite_url, store, store_site  # noqa: F401
