"""These modules decide what a workflow does next. Nothing here does I/O or reads a clock."""
