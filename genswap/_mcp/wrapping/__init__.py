"""What only a wrapped server needs: forwarding a request, its tasks, and its sandbox file."""
