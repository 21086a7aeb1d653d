"""Fuzz targets for the parsers that fpm wrote. The property tests share their checks."""
