"""What the integration tests share: a real fpm, a real nginx, and clients for both."""
