"""How a process gets ready before its plugin is known: the template, and the spares it forks."""
