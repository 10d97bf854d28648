"""Every child of the supervisor: workers, spares, templates, builds, the warden and the host.

`launcher.py` and `environments.py` are the real ports of those names.
"""
