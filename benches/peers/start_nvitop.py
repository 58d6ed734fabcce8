"""Start nvitop-exporter on loopback only.

By default it connects a socket towards a private address to learn its local address.
"""

import importlib
import sys


def main() -> int:
    """Run the exporter with this script's arguments."""
    cli = importlib.import_module("nvitop_exporter.cli")
    vars(cli)["get_ip_address"] = lambda: "127.0.0.1"
    sys.argv += ["--bind-address", "127.0.0.1", "--hostname", "bench"]
    return int(cli.main())


if __name__ == "__main__":
    sys.exit(main())
