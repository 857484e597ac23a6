"""Private training inside other frameworks. Each module imports its own, which is an extra."""
