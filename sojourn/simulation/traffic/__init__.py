"""Sources of traffic. Each gives a stream of frames: who is where, step by step."""
