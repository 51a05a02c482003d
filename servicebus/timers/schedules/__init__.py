"""Schedules: what `bus.schedule` registers, which version of them is in force, and sending their ticks."""
