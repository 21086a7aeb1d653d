"""The applications that the servers run."""
