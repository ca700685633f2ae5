"""What vehicles learn: models, data and its partitions."""
