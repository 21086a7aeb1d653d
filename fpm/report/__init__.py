"""Snapshots as text: the status page and metrics."""
