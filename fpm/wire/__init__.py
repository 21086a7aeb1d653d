"""Bytes to requests and responses to bytes, with no I/O."""
