from django.db import models


class Order(models.Model):  # type: ignore[misc]  # Django has no type annotations.
    id = models.SlugField(primary_key=True, max_length=40)
    cents = models.PositiveIntegerField()
    cancelled = models.BooleanField(default=False)
