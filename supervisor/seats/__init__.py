"""Keeps each seat filled with the workers that it wants.

`reconciler.py` decides which workers start and leave, and `workers.py` sees each one through.
"""
