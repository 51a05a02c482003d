from django.apps import AppConfig


class ServiceBusConfig(AppConfig):  # type: ignore[misc]  # Django has no type annotations.
    name = "servicebus.contrib.django"
    label = "servicebus"
