"""Decisions as pure functions, with no process and no clock."""
