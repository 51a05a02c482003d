"""A Django site whose views query and send."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from servicebus import Bus

URL = os.environ["DATABASE"]
if (parts := urlsplit(URL)).scheme == "sqlite":
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": parts.path[1:], "OPTIONS": {"timeout": 30}}
else:
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "USER": parts.username,
        "PASSWORD": parts.password,
        "HOST": parts.hostname,
        "PORT": parts.port,
    }
settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test", DATABASES={"default": database}
)
bus = Bus(os.environ["ENDPOINT"], transport=os.environ["TRANSPORT"], outbox=URL)


@dataclass
class Order:
    name: str


def query():
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")


def send(request, name):
    query()
    bus.blocking().send(Order(name), to=bus.name)
    query()
    return HttpResponse("sent")


def send_in_transaction(request, name):
    with transaction.atomic():
        bus.blocking().send(Order(name), to=bus.name, transaction=connection)
        query()
    return HttpResponse("sent")


urlpatterns = [path("now/<name>", send), path("atomic/<name>", send_in_transaction)]
application = get_wsgi_application()
