"""Where plugin code runs: the main thread, the pool, the event loop, and the context it finds."""
