"""What Modal and E2B are asked for, given a policy. The stand-ins record the rules and have no network."""

import pytest

from outlast import Agent, OutlastError, Sandbox, Secret, request_network
from outlast.sandboxes.network.hosts import Host
from outlast.sandboxes.network.policy import Policy
from outlast.sandboxes.network.secrets import Credential
from outlast.testing import call

VALUE = "ghp_$0123456789SECRET"


def modal_rules(request):
    *routes, rest = request.outbound_policy.routes
    assert rest.any.redirect.HasField("block")
    headers = {}
    for https in (route.https for route in routes if route.HasField("https")):
        [replacement] = https.header_replacements
        values = request.outbound_policy_ephemeral_secrets[replacement.ephemeral_secret_ref].contents
        headers[https.domains[0]] = {name: values[text[1:]] for name, text in replacement.headers.items()}
    return [domain for route in routes for domain in route.tls.domains], headers


def e2b_rules(request):
    assert request["denyOut"] == ["0.0.0.0/0"]
    rules = request.get("rules", {})
    return request.get("allowOut", []), {host: rule["transform"]["headers"] for host, [rule] in rules.items()}


async def test_a_grant_and_a_secret_become_rules_of_the_running_sandbox(kind, server, deployment):
    deployment.setenv(TOKEN=VALUE)
    deployment.script(
        [
            call("shell", command="echo $TOKEN"),
            call("request_network", hosts=["10.0.0.5:80"], reason="To read."),
            call("request_network", hosts=["api.example.com", "*.example.org"], reason="To read."),
            call("shell", command="true") + call("shell", command="true"),
            "Done.",
        ]
    )
    secret = Secret("TOKEN", hosts=["*.example.com"], header="X-Key: key {}")
    await deployment.serve(Agent("coder", sandbox=kind, secrets=[secret], tools=[request_network]))
    task = await deployment.client.start("Work.")
    [approval] = await deployment.approvals(task)
    await deployment.client.approve(task, approval.id)
    assert (await deployment.client.wait(task)).state == "completed"

    seen, private, *_ = await deployment.results(task)
    assert seen.text.strip() == secret.placeholder and "cannot allow 10.0.0.5:80" in private.text
    [created], [changed] = server.created, server.policies
    assert VALUE not in str(created)
    assert {"modal": modal_rules, "e2b": e2b_rules}[kind](changed) == (
        ["api.example.com", "*.example.org"],
        {"api.example.com": {"X-Key": f"key {VALUE}"}},
    )


def test_what_the_rules_cannot_say_is_refused(provider):
    for host in ("203.0.113.1", "example.com:22", "mirror.internal"):
        with pytest.raises(OutlastError, match=f"cannot allow {host}"):
            provider.validate(Sandbox(network=[host]))
    twice = tuple(Credential(Secret(name, hosts=["example.com"]), VALUE) for name in ("A", "B"))
    with pytest.raises(OutlastError, match="two secrets set the header Authorization"):
        provider.validate_policy(Sandbox(), Policy((Host("example.com"),), twice))
