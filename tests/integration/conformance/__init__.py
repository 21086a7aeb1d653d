"""One suite, run over every pairing of wire protocol, parser and gateway."""
