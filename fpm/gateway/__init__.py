"""Calling the app: loading, WSGI, ASGI and lifespan."""
