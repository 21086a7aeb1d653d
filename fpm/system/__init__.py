"""Everything that is specific to Linux."""
