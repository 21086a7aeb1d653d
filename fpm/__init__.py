"""A pre-fork WSGI and ASGI server in the style of PHP-FPM."""

__version__ = "0.1.0"
