"""The parts of `wrapped_backend.py`: forwarding a request, and the tasks that outlive one."""
