"""Copying a bus to another store or transport."""
