"""Works out which Python program a `command` comes down to, so that a worker can fork it."""
