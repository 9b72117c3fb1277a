"""The OpenAI API, as a second front end on the one request path."""
