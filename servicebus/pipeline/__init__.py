"""One delivery, from the transport to its acknowledgement. Start with `steps.py`."""
