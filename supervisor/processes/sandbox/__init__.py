"""Confines a plugin's processes with Landlock and seccomp, from before their first instruction.

`sandboxes.py` works out what a plugin may reach, `rulesets.py` and `syscalls.py` put that in the
kernel's terms, and `confine.py` applies it and then becomes the plugin's interpreter.
"""
