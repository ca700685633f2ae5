"""A scheduler as an HTTP service, and the client that consults it."""
