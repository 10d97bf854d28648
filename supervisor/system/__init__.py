"""What the doing packages stand on: the socket, the side thread, the log and the state folder."""
