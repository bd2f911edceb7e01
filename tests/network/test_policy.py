"""The policy as a function. Names resolve from a table here, and no packet is sent."""

from ipaddress import ip_address, ip_network

import pytest
from pydantic import ValidationError

from outlast.core.errors import OutlastError
from outlast.core.settings import Settings
from outlast.sandboxes.config import Sandbox
from outlast.sandboxes.network.hosts import Host, parse_address
from outlast.sandboxes.network.policy import HostRefused, Policy
from outlast.sandboxes.network.reserved import reserved_hosts, reserving_desk
from outlast.sandboxes.network.secrets import Credential, Secret
from outlast.sandboxes.providers.host.direct_route import firewall_rules

DNS = {
    "example.com": ["203.0.113.1"],
    "files.example.com": ["203.0.113.2", "10.0.0.9"],
    "rebound.example.com": ["127.0.0.1"],
    "mapped.example.com": ["::ffff:10.0.0.9"],
    "keys.example.com": ["169.254.169.254"],
    "mirror.example.com": ["10.0.0.5"],
    "mirror": ["172.18.0.7"],
    "localhost": ["127.0.0.1"],
    "temporal": ["172.18.0.2"],
    "alias.internal": ["172.18.0.2"],
    "keys.internal": ["169.254.169.254"],
}
RESERVED = ("temporal", "127.0.0.1:8765", "ns.cloud.example.org:7233")


def lookup(name):
    return [*map(parse_address, DNS.get(name, ()))]


def policy(*hosts):
    return Policy(tuple(map(Host.parse, hosts)), reserved=tuple(map(Host.parse, RESERVED)))


@pytest.mark.parametrize(
    ("hosts", "target", "address"),
    [
        (["example.com"], "example.com:443", "203.0.113.1"),
        (["Example.COM."], "EXAMPLE.com:80", "203.0.113.1"),
        (["example.com:22"], "example.com:22", "203.0.113.1"),
        (["*.example.com"], "files.example.com:443", "203.0.113.2"),
        (["*"], "example.com:22", "203.0.113.1"),
        (["*"], "[2001:db8::1]:443", "2001:db8::1"),
        (["*", "10.0.0.5:5432"], "10.0.0.5:5432", "10.0.0.5"),
        (["127.0.0.2:8080"], "[::ffff:127.0.0.2]:8080", "127.0.0.2"),
        (["mirror.example.com", "10.0.0.5"], "mirror.example.com:443", "10.0.0.5"),
        (["mirror:3141"], "mirror:3141", "172.18.0.7"),
        (["localhost:3000"], "localhost:3000", "127.0.0.1"),
    ],
)
def test_allowed(hosts, target, address):
    assert policy(*hosts).addresses_for(Host.parse(target), lookup) == [ip_address(address)]


@pytest.mark.parametrize(
    ("hosts", "target", "reason"),
    [
        (["example.com"], "example.com:22", "example.com:22: it is not listed"),
        (["example.com"], "files.example.com:443", "files.example.com: it is not listed"),
        (["*.example.com"], "example.com:443", "not listed"),
        (["*.example.com"], "badexample.com:443", "not listed"),
        (["127.0.0.2:8080"], "127.0.0.2:8081", "not listed"),
        (["127.0.0.2:8080"], "127.0.0.3:8080", "not listed"),
        *(
            (["*"], f"{address}:80", "private")
            for address in (
                *("10.0.0.5", "172.16.0.1", "192.168.1.1", "100.64.0.1", "127.0.0.1", "0.0.0.0", "224.0.0.1"),
                *("[::1]", "[::]", "[fd00::1]", "[::ffff:a00:5]", "[64:ff9b::a00:5]", "[2002:a00:5::1]"),
                *("localhost", "mirror", "host.docker.internal", "rebound.example.com", "mapped.example.com"),
            )
        ),
        (["mirror.example.com"], "mirror.example.com:443", "private address 10.0.0.5:443"),
        (["*.internal"], "alias.internal:443", "Temporal"),
        (["*"], "169.254.169.254:80", "metadata"),
        (["*"], "168.63.129.16:80", "metadata"),
        (["keys.example.com", "169.254.169.254"], "keys.example.com:80", "metadata"),
        (["keys.internal"], "keys.internal:80", "metadata"),
        (["*"], "ns.cloud.example.org:7233", "Temporal"),
        (["172.18.0.2:7243"], "172.18.0.2:7243", "Temporal"),
        (["rebound.example.com:8765"], "rebound.example.com:8765", "desk"),
    ],
)
def test_refused(hosts, target, reason):
    with pytest.raises(HostRefused, match=reason):
        policy(*hosts).addresses_for(Host.parse(target), lookup)


def test_a_name_that_is_not_allowed_is_not_looked_up():
    asked = []
    with pytest.raises(HostRefused):
        policy("example.com").addresses_for(Host("stolen-data.example.org", 443), asked.append)
    assert asked == []


@pytest.mark.parametrize(
    "host",
    [
        *("169.254.169.254", "169.254.170.2:80", "[fd00:ec2::254]", "[::ffff:169.254.169.254]"),
        *("100.100.100.200", "metadata.google.internal", "temporal:7233", "temporal", "*.example.org:7233"),
        *("localhost:8765", "127.0.0.9:8765", "[::1]:8765", "host.docker.internal:8765"),
    ],
)
def test_what_can_never_be_listed(host):
    policy("*", "example.com", "127.0.0.2:8080").check()
    with pytest.raises(OutlastError, match="cannot be allowed"):
        policy("example.com", host).check()


@pytest.mark.parametrize(
    "host",
    [
        *("", "https://example.com", "example.com/a", "a b", "a:0", "a:70000", "*example.com", "*:22", "*."),
        *("10.0.0.0/8", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "::1", "a@b", "a\nb", "a." * 200),
    ],
)
def test_what_is_no_host(host):
    with pytest.raises(ValidationError, match="is not a host"):
        Sandbox(network=[host])


def test_the_deployment_reserves_its_temporal_and_its_desks(monkeypatch):
    monkeypatch.setenv("OUTLAST_RESERVED_HOSTS", "desk, ui.example.com:443")
    settings = Settings()
    with reserving_desk(settings.home, 9001):
        reserved = {*map(str, reserved_hosts(settings, "temporal.internal:17233"))}
    assert {"127.0.0.1:9001", "127.0.0.1:8233", "desk", "ui.example.com:443"} < reserved
    assert {"temporal.internal:17233", "temporal.internal:7243"} < reserved
    assert Host("127.0.0.1", 9001) not in reserved_hosts(settings, "")


def test_the_direct_route_has_the_same_rules():
    rules = firewall_rules(policy("*", "10.0.0.5:5432", "mirror:3141", "172.18.0.2:1"), "10.0.2.3", lookup)

    def accepts(address, port):
        for rule in rules[1:]:
            if ip_address(address) in ip_network(rule["network"]) and rule.get("port", port) == port:
                return rule["accept"]
        return True

    allowed = [("203.0.113.1", 22), ("10.0.0.5", 5432), ("172.18.0.7", 3141), ("10.0.2.3", 53)]
    refused = [("10.0.0.5", 22), ("10.0.2.2", 80), ("172.18.0.2", 1), ("169.254.169.254", 80), ("fe80::1", 1)]
    assert [target for target in allowed + refused if accepts(*target)] == allowed


def test_a_secret_is_for_its_hosts_alone_and_its_value_is_not_printed():
    credential = Credential(Secret("TOKEN", hosts=["*.example.com", "127.0.0.2:81"]), "the-value")
    rules = Policy(credentials=(credential,))
    targets = ["a.example.com:443", "127.0.0.2:81", "example.com:443", "127.0.0.2:82"]
    assert [bool(rules.credentials_for(Host.parse(each))) for each in targets] == [True, True, False, False]
    assert "the-value" not in repr(rules)
    for hosts in ("example.com", [], ["*"], ["https://example.com"]):
        with pytest.raises(OutlastError, match="Secret 'TOKEN'"):
            Secret("TOKEN", hosts=hosts)
