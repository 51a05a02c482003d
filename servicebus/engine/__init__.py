"""One saga: how an input changes it once. Start with `commit.py`."""
