"""What fpm's processes share and say to each other."""
