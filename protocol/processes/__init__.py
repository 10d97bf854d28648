"""What passes between the supervisor and a process that it starts, apart from their messages."""
