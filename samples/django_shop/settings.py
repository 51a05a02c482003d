"""The bus finds its database here too."""

import os

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite:///django_shop.db")

if DATABASE_URL.startswith("sqlite:///"):
    database: dict[str, object] = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATABASE_URL.removeprefix("sqlite:///"),
        # Workers write here too. Without it, a transaction that reads first fails instead of waiting.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
else:
    from psycopg.conninfo import conninfo_to_dict

    options = conninfo_to_dict(DATABASE_URL)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}

DATABASES = {"default": database}
INSTALLED_APPS = ["samples.django_shop", "servicebus.contrib.django"]
ROOT_URLCONF = "samples.django_shop.views"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
SECRET_KEY = "only a sample"
