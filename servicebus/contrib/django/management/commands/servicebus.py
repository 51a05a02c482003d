"""`manage.py servicebus` is the `servicebus` command, with Django set up."""

from argparse import REMAINDER, ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand

from servicebus.cli.app import main


class Command(BaseCommand):  # type: ignore[misc]  # Django has no type annotations.
    help = "Run a servicebus command, such as: servicebus run shop.orders:bus --workers 4"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("arguments", nargs=REMAINDER, help="Give none for the list of commands.")

    def handle(self, *_: str, arguments: list[str], **options: Any) -> None:
        # Django has acted on these two, wherever they stand.
        djangos = ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        try:
            main(djangos.parse_known_args(arguments)[1], prog_name="manage.py servicebus")
        except SystemExit as ended:
            if ended.code:  # A success must return, for `call_command`.
                raise
