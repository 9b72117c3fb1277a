"""The router: checks a request, places each prompt, merges the streams and sums the usage."""
