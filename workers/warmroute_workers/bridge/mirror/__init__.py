"""Follows a server's KV events, and keeps the index in step with its cache. It knows no kind of server."""
