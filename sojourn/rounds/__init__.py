"""One round of federated learning, from top to bottom: select, send, collect and aggregate."""
