"""What a process needs from its machine: a model's files, sockets, logs and threads."""
