"""A token is random text that tells one save or claim from every other."""

import os
from random import Random

# Our own, since a handler may seed the global one. `os.urandom` would give up the GIL for every save.
_random = Random()
os.register_at_fork(after_in_child=_random.seed)


def new_token() -> str:
    return f"{_random.getrandbits(64):016x}"
