"""The journal's format, its migrations and its queries.

Each query is a plain function of a connection. `storage/journal.py` runs them on its thread.
"""
