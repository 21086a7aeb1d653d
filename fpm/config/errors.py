"""The error that bad settings raise."""


class ConfigError(Exception):
    """Bad settings. The text says where and why, and is fit to show to the user."""
