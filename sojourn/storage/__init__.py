"""What is kept on disk: atomic files, saved state and trained networks."""
