"""From `run --file` to `apply`, through a worker and a real sandbox."""

import json

from outlast.testing import call
from tests.apply.conftest import LINES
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
    assert "conflict  a.txt: you and the task both" in (await outlast("apply", task, code=1)).stderr
    (shop / "a.txt").write_text(LINES + "mine")
    applied = json.loads((await outlast("apply", task, "--json")).stdout)
    assert applied["files"] == [{"path": str(shop / "a.txt"), "change": "merged"}]
    assert "Nothing new to apply" in (await outlast("apply", task)).stderr
    await outlast("files", task, tmp_path / "built", "shop/out")
    assert [path.name for path in (tmp_path / "built/shop").rglob("*")] == ["out", "app"]
