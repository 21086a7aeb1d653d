"""Settings, each declared once, and the pool files that set them."""
