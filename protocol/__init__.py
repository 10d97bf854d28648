"""What the supervisor, its workers and its clients agree on. No sockets, no clocks. Private."""
