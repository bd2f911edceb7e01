import pytest

from outlast import Agent, Git, Manifest, OutlastError
from outlast.core.contracts import GitSource
from outlast.manifests.cloneable import allowed_clone
from tests.manifests.servers import GitHost, serving
from tests.support.checkouts import repository, sh

ACME = Git("https://git.example/acme/*", token_env="TOKEN", depth=None)
GRANTS = [ACME, "git@git.example:tools.git", Git("/srv/site", "live")]


@pytest.mark.parametrize(
    ("url", "ref", "at", "entry"),
    [
        (
            url := "https://git.example/acme/shop.git",
            "v1",
            "shop",
            Git(url, "v1", token_env="TOKEN", depth=None),
        ),
        ("git@git.example:tools", None, "tools", Git("git@git.example:tools.git")),
        ("/srv/site/", None, "site", Git("/srv/site", "live")),
    ],
)
def test_a_listed_repository_is_cloned_with_its_grants_options(url, ref, at, entry):
    assert allowed_clone(GitSource(url=url, ref=ref), GRANTS) == Manifest({at: entry})


@pytest.mark.parametrize(
    "url",
    [
        *(
            f"https://git.example/acme/{name}"
            for name in ("..", "../other/x", "%2e%2e", "a/b", "x?y", "*", "")
        ),
        "https://git.example/acme-rival/shop",
        "https://hush@git.example/acme/shop",
        "http://git.example/acme/shop",
        "/srv/site/../private",
    ],
)
def test_any_other_is_refused(url):
    with pytest.raises(OutlastError, match="cloneable") as caught:
        allowed_clone(GitSource(url=url), GRANTS)
    assert "hush" not in str(caught.value)


def test_a_ref_cannot_be_an_option_and_a_grant_cannot_cover_hosts():
    with pytest.raises(OutlastError, match="not a branch"):
        allowed_clone(GitSource(url="/srv/site", ref="--upload-pack=x"), GRANTS)
    for wide in ("https://*", "https://*.example/x", "https://git.example/*/*"):
        with pytest.raises(OutlastError, match="own name"):
            Agent("coder", cloneable=[wide])


async def test_a_task_names_a_repository_that_its_agent_allows(deployment, tmp_path, monkeypatch):
    repo = repository(tmp_path / "repo", {"a.txt": "main"})
    sh(repo, "git switch -qc topic; echo topic > a.txt; git commit -qam topic; git switch -q main")
    monkeypatch.setenv("GIT_HOST_TOKEN", "hush")
    deployment.script(["Done."])
    with serving(GitHost, root=tmp_path, token="hush") as host:
        await deployment.serve(Agent("coder", cloneable=[Git(f"{host.url}/*", token_env="GIT_HOST_TOKEN")]))
        temporal, queue = await deployment.client.temporal(), deployment.client.settings.task_queue
        body = {"prompt": "Look.", "git": {"url": f"{host.url}/repo", "ref": "topic"}}
        await temporal.execute_workflow("AgentTask", body, id=tmp_path.name, task_queue=queue)
        refused = await deployment.client.run("Look.", git={"url": str(repo)})
    assert await deployment.text(tmp_path.name, "repo/a.txt") == "topic\n"
    assert refused.error.kind == "clone_refused"
