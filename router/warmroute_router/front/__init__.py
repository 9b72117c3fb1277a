"""The two front ends, HTTP and gRPC. They read a request, hand it to the router, and write its reply."""
