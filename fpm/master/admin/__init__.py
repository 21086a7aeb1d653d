"""The admin API, served by the master so that it answers when every worker is stuck."""
