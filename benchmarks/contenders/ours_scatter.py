"""servicebus with a saga that scatters, and the handler that answers it."""

from dataclasses import dataclass
from datetime import timedelta

from benchmarks.contenders import gun
from benchmarks.contenders.ours import Done, starting_gun
from servicebus import Bus, ConsumeContext, Gathered, Process, ProcessContext, ProcessData


@dataclass
class Upload:
    album: str
    photos: int


@dataclass
class Resize:
    photo: int


@dataclass
class Resized:
    photo: int


@dataclass
class Album(ProcessData):
    photos: int = 0


album = Process("Album", Album, correlate_by="album")


@album.starts_with
async def upload(message: Upload, data: Album, context: ProcessContext) -> None:
    data.photos = message.photos
    context.scatter(map(Resize, range(message.photos)), within=timedelta(hours=1), name="resize")


@album.on_gather("resize")
async def resized(gathered: Gathered[Resized], data: Album, context: ProcessContext) -> None:
    whole = [reply.photo for reply in gathered.replies] == [*range(data.photos)]
    context.send(Done(data.correlation_id if whole else "wrong replies"), to=gun.SINK)
    context.mark_complete()


bus = Bus(gun.QUEUE)
bus.include(album)
bus.resource(starting_gun._factory)


@bus.handler
async def resize(message: Resize, context: ConsumeContext) -> None:
    context.reply(Resized(message.photo))
