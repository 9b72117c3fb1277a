"""Workers as Ray actors. Only this folder imports Ray."""
