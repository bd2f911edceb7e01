"""The firewall of the direct route, which an open policy adds for traffic that no proxy can carry."""

from contextlib import suppress

from outlast.sandboxes.network.hosts import METADATA_IPV4, PRIVATE_IPV4, Host, lookup
from outlast.sandboxes.network.policy import HostRefused, Lookup, Policy
from outlast.sandboxes.providers.host.firewall import Rule


def firewall_rules(policy: Policy, resolvers: str, lookup: Lookup = lookup) -> list[Rule]:
    """`resolvers` is the network in which the sandbox's name servers are."""
    rules: list[Rule] = [{"accept": True, "interface": "lo"}]
    rules.append({"accept": True, "network": resolvers, "port": 53})
    for own in policy.reserved:
        for address in [own.address] if own.address else lookup(own.name):
            rule: Rule = {"accept": False, "network": str(address)}
            rules.append({**rule, "port": own.port} if own.port else rule)
    for entry in policy.hosts:
        for port in entry.ports if entry.is_private else ():
            with suppress(HostRefused):
                for address in policy.addresses_for(Host(entry.name, port), lookup):
                    rules.append({"accept": True, "network": str(address), "port": port})
    rules += [{"accept": False, "network": network} for network in (*METADATA_IPV4, *PRIVATE_IPV4, "::/0")]
    return rules
