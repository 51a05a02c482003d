"""A worker command is saved with its transition, and then handed to a sink until that gives a receipt."""
