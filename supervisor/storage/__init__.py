"""The journal, and the files of generations. `journal.py` and `store.py` are the real ports."""
