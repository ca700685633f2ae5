"""The Flower mods that score, protect and mask a vehicle's update."""
