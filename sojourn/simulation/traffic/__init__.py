"""Sources of traffic. Each gives a stream of frames: who is where, step by step."""

import os

# Arrow's own allocator reserves 1 GB of address space at once, which `ulimit -v` may not allow.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
