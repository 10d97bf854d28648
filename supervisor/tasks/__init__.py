"""Waiting without an event loop: promises, timers, and the scopes that own every task."""
