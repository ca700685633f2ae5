"""Real boxes: their keys and compose files, and the services that run on them."""
