"""A container's health check: `python -m sojourn.deploy.probe PORT-OR-SOCKET`."""

import socket
import sys

if __name__ == "__main__":
    target = sys.argv[1]
    with socket.socket(socket.AF_INET if target.isdigit() else socket.AF_UNIX) as link:
        link.settimeout(5)
        sys.exit(link.connect_ex(("127.0.0.1", int(target)) if target.isdigit() else target))
