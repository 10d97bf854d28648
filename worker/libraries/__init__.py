"""Imports a plugin's libraries ahead of its start, in such a way that nobody can tell."""
