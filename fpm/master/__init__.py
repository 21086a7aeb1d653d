"""The process that owns sockets, children, timers and the queue."""
