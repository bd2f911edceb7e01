"""The firewall's rules in a real kernel, in a network namespace that has only loopback."""

import json
import subprocess
import sys

from outlast.core import programs
from outlast.sandboxes.providers.host import firewall

TRY = """
import json, runpy, socket, sys
addresses = json.loads(sys.argv[3])
servers = [socket.create_server(tuple(address)) for address in addresses]
runpy.run_path(sys.argv[1])["apply"](json.loads(sys.argv[2]))

def reaches(address, device):
    with socket.socket() as client:
        client.settimeout(0.1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
        return client.connect_ex(tuple(address)) == 0

print(json.dumps([address for address in addresses if reaches(address, b"") or reaches(address, b"lo")]))
"""


def test_the_first_rule_that_matches_decides():
    rules = [
        {"accept": True, "network": "127.0.1.5", "port": 5432},
        {"accept": False, "network": "127.0.1.0/24"},
        {"accept": False, "network": "::/0"},
        {"accept": True, "interface": "lo"},
        {"accept": False, "network": "127.0.0.0/8"},
    ]
    allowed = [["127.0.1.5", 5432], ["127.0.0.255", 8080], ["127.0.2.0", 8080]]
    refused = [["127.0.1.5", 5433], ["127.0.1.0", 5432], ["127.0.1.255", 8080]]
    alone = [
        programs.find("bwrap"),
        "--unshare-user",
        "--unshare-net",
        "--cap-add",
        "ALL",
        "--dev-bind",
        "/",
        "/",
    ]
    arguments = [firewall.__file__, json.dumps(rules), json.dumps(allowed + refused)]
    assert json.loads(subprocess.check_output([*alone, sys.executable, "-c", TRY, *arguments])) == allowed
