"""From `run --file` to `apply`, through a worker and a real sandbox."""

import json

import pytest

from outlast import Agent, ask_user
from outlast.testing import call
from tests.apply.conftest import LINES, files_in
from tests.cli.support import outlast
from tests.support.checkouts import sh, write_tree

KEY = "sk-hush"


async def test_a_worktree_goes_in_and_the_fix_comes_out(deployment, repo, tmp_path, monkeypatch):
    sh(repo, f"git remote add origin https://{KEY}@example.com/r; git worktree add -qb topic ../shop")
    shop = write_tree(
        tmp_path / "shop", {".env": KEY, ".venv/pyvenv.cfg": "", "out/old": "", "data.log": "1"}
    )
    work = """cd shop; git status -sb; git remote -v; cat .env data.log; git switch -qc agent
        sed -i 1d a.txt; git commit -qam Fix; mkdir out; head -c 9000000 /dev/zero > out/app"""
    deployment.script([call("shell", command=work), "Done."])
    await deployment.serve()
    monkeypatch.chdir(shop)

    run = await outlast(
        "run", "Fix it", "--id", task := tmp_path.name, "--file", ".", "--include", "data.log"
    )

    left_out = "Left out: shop/.env, shop/.venv/, shop/out/ ("
    conversation = "".join(entry.model_dump_json() for entry in await deployment.client.log(task))
    assert left_out in run.stderr
    assert left_out in conversation
    assert "## topic" in conversation
    assert KEY not in conversation
    assert run.stderr.splitlines()[-3:] == [
        "Changed 1 file (+0 -1)",
        "  modified shop/a.txt",
        f"Review it: outlast diff {task}    Apply it: outlast apply {task}",
    ]
    assert (await outlast("diff", task)).stdout.count("diff --git") == 1
    assert "The branch fix in . is now at" in (await outlast("apply", task, "--branch", "fix")).stdout
    assert sh(shop, "git log --format=%s --numstat ..fix") == "Fix\n\n0\t1\ta.txt"

    (shop / "a.txt").write_text("mine" + LINES)
    assert "conflict  a.txt: Both sides changed it" in (await outlast("apply", task, code=1)).stderr
    (shop / "a.txt").write_text(LINES + "mine")
    applied = json.loads((await outlast("apply", task, "--json")).stdout)
    assert applied["files"] == [{"path": str(shop / "a.txt"), "change": "merged"}]
    assert "Nothing new to apply" in (await outlast("apply", task)).stderr
    await outlast("files", task, tmp_path / "built", "shop/out")
    assert [path.name for path in (tmp_path / "built/shop").rglob("*")] == ["out", "app"]


async def test_an_edit_by_hand_reaches_the_agent_with_sync(deployment, repo, tmp_path, monkeypatch):
    def edit(script):
        return [call("shell", command=f"cd repo; {script}; head -3 a.txt"), "Done."]

    steps = [*edit("sed -i '1s/.*/one/' a.txt"), *edit("sed -i '3s/.*/three/' a.txt"), *edit("touch new")]
    model = deployment.script(steps)
    await deployment.serve()
    monkeypatch.chdir(repo)
    await outlast("run", "Fix it", "--id", task := tmp_path.name, "--file", ".")
    await outlast("apply", task)
    sh(repo, "sed -i '2s/.*/mine/' a.txt")

    unaware = await outlast("resume", task, "Now the third line", "--watch")
    assert "The task does not have your changes to a.txt. `resume --sync` sends them." in unaware.stderr
    refused = await outlast("apply", task, code=1)
    assert f"outlast apply {task} --markers" in refused.stderr and "--sync" in refused.stderr
    await outlast("apply", task, "--markers", code=1)
    marked = "one\n<<<<<<< yours\nmine\nline 3\n=======\nline 2\nthree\n>>>>>>> task\n"
    assert files_in(repo)["a.txt"].startswith(marked)
    await outlast("apply", task, "--undo")
    assert files_in(repo)["a.txt"].startswith("one\nmine\nline 3\n")
    await outlast("apply", task, "--markers", code=1)
    sh(repo, "sed -i '2d;4,6d;8d' a.txt")

    assert "does not have" not in (await outlast("resume", task, "Go on", "--sync", "--watch")).stderr
    assert b"now merged into it: repo/a.txt" in model.requests[-1].raw
    assert (await deployment.results(task))[-1].text.startswith("one\nmine\nthree")
    assert (await outlast("apply", task)).stdout.split() == ["added", "new"]


async def test_an_answer_to_a_running_task_carries_changes_once(deployment, repo):
    deployment.script(
        [call("ask_user", question="Which?"), call("shell", command="cat repo/choice"), "Done."]
    )
    await deployment.serve(Agent("coder", tools=[ask_user]))
    client = deployment.client
    task = await client.start("Fix it", files=[repo])
    await deployment.until(task, lambda status: status.question)
    write_tree(repo, {"choice": "the second", ".env": KEY})

    for _ in range(2):
        await client.say(task, "See the file.", id="answer", sync=True)
    await client.wait(task)

    assert (await deployment.results(task))[-1].text.startswith("the second")
    assert "repo/.env" not in await client.entries(task)
    assert await client.unsynced(task) == (await client.apply(task)).files == []


@pytest.mark.acceptance
async def test_what_differs_from_the_task_is_named_and_goes_with_it(deployment, repo, tmp_path, monkeypatch):
    work = r"""cd repo; git stash -qu; mkdir out; mv src/b.txt out/; echo postgresql://db > url
        printf '<<<<<<< ours\n1\n=======\n2\n>>>>>>> coder\n' > merged"""
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    deployment.script([call("shell", command=work), "Done."])
    await deployment.serve(Agent("coder", secrets=["DB_PASSWORD"]))
    monkeypatch.chdir(write_tree(repo, {"a.txt": LINES + "my line\n", "notes": "my notes\n"}))
    before = files_in(repo)
    await outlast("run", "Fix it", "--id", task := tmp_path.name, "--file", ".")

    assert (
        "url: It has a placeholder for the secret DB_PASSWORD"
        in (await outlast("apply", task, code=1)).stderr
    )
    said = (await outlast("apply", task, "--markers", code=1)).stderr
    assert "Kept your work in a.txt, notes" in said
    assert "The task left conflict markers in merged." in said
    assert "Not applied: src/b.txt. The task moved it to repo/out/b.txt" in said
    assert files_in(repo).items() > before.items() and not (repo / "url").exists()

    ledgers = deployment.client.settings.home / "applied"
    had = len(list(ledgers.rglob("state")))
    await outlast("delete", task)
    assert len(list(ledgers.rglob("state"))) == had - 1
