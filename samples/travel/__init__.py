"""Trips that are booked whole or not at all, in turn by a pure saga and at once by a process."""
