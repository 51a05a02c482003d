from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

from tests.contrib.django_project.ledger import Note, Post, bus


def post(request, name):
    with transaction.atomic():
        bus.blocking().send(Post(name), transaction=connection)
        transaction.set_rollback("undo" in request.GET)
    return HttpResponse()


def note(request, name):
    bus.blocking().send(Note(name))
    return HttpResponse()


async def ping(request):
    return HttpResponse("pong")


urlpatterns = [path("post/<name>", post), path("note/<name>", note), path("ping", ping)]
