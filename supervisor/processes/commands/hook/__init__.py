"""This folder is put on the `PYTHONPATH` of a command that is asked, so it must hold no more."""
