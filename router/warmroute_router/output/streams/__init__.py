"""A server's streamed reply on its way to the caller, in a form that lets another server carry it on."""
