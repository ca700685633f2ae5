"""What the server and the vehicles agree on: the fleet, records, weights and masked rounds."""
