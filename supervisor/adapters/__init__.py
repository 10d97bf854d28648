"""What is optional: the watch, remote clients, probes, metrics and systemd.

Each is imported only if it was asked for, and the core knows of none.
"""
