from django.db import models


class Entry(models.Model):
    name = models.TextField()

    class Meta:
        db_table = "entries"
