"""Django support. As an installed app, it adds the command `manage.py servicebus`."""

from servicebus.contrib.django.database import DjangoDatabase
from servicebus.contrib.django.harness import DjangoHarness

__all__ = ["DjangoDatabase", "DjangoHarness"]
