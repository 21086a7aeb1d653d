"""The master's logs. None of them ever blocks its loop."""
