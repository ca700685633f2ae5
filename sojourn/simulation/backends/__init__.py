"""The client backends, which do the vehicles' real work for a simulated road."""
