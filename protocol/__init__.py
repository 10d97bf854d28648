"""What the supervisor, its workers and its clients agree on, and the small helpers that they share.

It is private, opens no socket and reads no clock.
"""
