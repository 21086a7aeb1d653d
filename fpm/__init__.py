"""A pre-fork WSGI and ASGI server in the style of PHP-FPM."""
