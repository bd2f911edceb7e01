"""Secrets in files: never stored, never lost."""

import pytest

from outlast import OutlastError
from outlast.sandboxes.operations import ApplyPatch, Edit, Read, Write
from outlast.storage.snapshots.changes import CHUNK_BYTES, Change
from tests.guest.harness import PYTHON, Box

TOKEN = 'hunter2/&"hunter3'
IN_URL = f'{PYTHON} -c \'import os, urllib.parse as p; print(p.quote(os.environ["TOKEN"], safe=""))\''


@pytest.fixture
async def box(fresh):
    return await fresh.load(secrets={"TOKEN": TOKEN}, placeholder_tag="ours")


async def test_a_secret_in_a_text_file_is_stored_as_a_placeholder(box):
    across_chunks = f"yes | head -c {CHUNK_BYTES - 5}; echo $TOKEN"
    await box.run(f"echo key=$TOKEN | tee .env > ~/.netrc; {IN_URL} > url; ({across_chunks}) > log")
    stored = [tree.read(path) for tree in (box.snapshot, box.overlays["home"]) for path in tree.entries]
    assert len(stored) == 4 and not any(b"hunter" in content for content in stored)
    assert box.snapshot.read(".env") == b"key=[secret:TOKEN:ours]\n"

    for secrets, tag, key, url in [
        ({"TOKEN": TOKEN}, "ours", TOKEN, "hunter2%2F%26%22hunter3"),
        ({"TOKEN": "rotated/"}, "ours", "rotated/", "rotated%2F"),
        ({"OTHER": "another"}, "ours", "[secret:TOKEN:ours]", "[secret:TOKEN/url:ours]"),
        ({"TOKEN": TOKEN}, "theirs", "[secret:TOKEN:ours]", "[secret:TOKEN/url:ours]"),
    ]:
        async with Box() as other:
            await other.load(box.snapshot.changes(), box.overlays, secrets=secrets, placeholder_tag=tag)
            assert (other.root / ".env").read_text() == (other.home / ".netrc").read_text() == f"key={key}\n"
            assert (other.root / "url").read_text() == f"{url}\n"
            assert (other.root / "log").read_text().endswith(f"y{key}\n")
            assert not (await other.attempt(": >> .env; : >> log; : >> url")).stored.changed


async def test_a_value_that_the_user_attached_stays_in_that_file(fresh):
    attached = Change("compose.yml", "file", 0o644, 0, 16, content=[b"image: postgres\n"])
    box = await fresh.load([attached], secrets={"PASSWORD": "postgres"})
    await box.run("echo more >> compose.yml; echo $PASSWORD > new; git init -q; git add compose.yml")
    assert box.snapshot.read("compose.yml") == b"image: postgres\nmore\n"
    assert b"postgres" not in box.snapshot.read("new")


@pytest.mark.parametrize(
    "script",
    [
        "echo key=$TOKEN > .env; git add .env; git rm -qf .env",
        f"(yes | head -c {2 * CHUNK_BYTES - 18}; echo $TOKEN) > log; git add log",
        'git commit -q --allow-empty -m "Use $TOKEN"',
        "cd; git init -q --bare kept; echo $TOKEN | git -C kept hash-object -w --stdin",
        "echo key=$TOKEN > .env; git add .env; git commit -qm key; git gc -q --prune=now",
        # The larger version is the base, so that the secret is in a delta, and in two of its instructions.
        "seq 2000 > a; git commit -qam long; (seq 1000; printf %0115d%s 0 $TOKEN) > a; git commit -qam key;"
        "git gc -q --prune=now",
        "echo $TOKEN > a; git commit -qam key; git bundle create -q all.bundle --all; rm -rf .git",
        # The bundle names the base of its delta by an id, whose length depends on the hash.
        *(
            f"rm -rf .git; git init -q --object-format={hash}; seq 2000 > a; git add a; git commit -qm long;"
            "(seq 1000; echo $TOKEN) > a; git commit -qam key; git bundle create -q b.bundle HEAD~..HEAD;"
            "rm -rf .git"
            for hash in ("sha1", "sha256")
        ),
    ],
)
async def test_a_step_that_gives_git_a_secret_is_refused(box, script):
    assert (await box.run("git init -q; echo harmless > a; git add a; git commit -qm first")).ok
    with pytest.raises(OutlastError, match="staged or committed"):
        await box.run(script)


@pytest.mark.parametrize(
    "script",
    [
        "tar czf all.tgz .env",
        "gzip < .env > all",
        *(f"{PYTHON} -m zipfile -c all.{kind} .env" for kind in ("zip", "whl")),
        *(f"{PYTHON} -m tarfile -c all.tar.{kind} .env" for kind in ("xz", "bz2")),
        # The first member is damaged.
        f"seq 99 > a; {PYTHON} -m zipfile -c all.zip a .env;"
        "printf xx | dd of=all.zip seek=17 bs=2 conv=notrunc",
    ],
)
async def test_a_step_that_compresses_a_secret_is_refused(box, script):
    assert (await box.run(f"echo harmless > .env; {script}; echo not really > damaged.zip")).ok
    with pytest.raises(OutlastError, match=r"archive all.* holds a secret"):
        await box.run(f"echo $TOKEN > .env; {script}")


@pytest.mark.parametrize(
    "script",
    ['mkdir -p "page?key=$TOKEN/below"', 'mkdir "${TOKEN%/*}"; touch "$TOKEN"', 'ln -sf "$TOKEN" link'],
)
async def test_a_step_that_puts_a_secret_in_a_name_is_refused(box, script):
    assert (await box.run("ln -s harmless link")).ok
    with pytest.raises(OutlastError, match="name or the target of") as refusal:
        await box.run(script)
    assert TOKEN not in str(refusal.value)


async def test_a_secret_in_a_binary_file_is_not_stored_and_comes_back(box):
    create = "db = sqlite3.connect('db'); db.execute('create table t as select ?', [os.environ['TOKEN']])"
    await box.run(f'{PYTHON} -c "import os, sqlite3; {create}"; echo $TOKEN > .env; tar cf all.tar .env')
    await box.run(f"(head -c {CHUNK_BYTES - 5} /dev/zero; echo $TOKEN) > large")
    names = ["db", "all.tar", "large"]
    assert not any(b"hunter" in box.snapshot.read(name) for name in names)

    async with Box() as other:
        await other.load(box.snapshot.changes(), secrets={"TOKEN": TOKEN}, placeholder_tag="ours")
        for name in names:
            assert (other.root / name).read_bytes() == (box.root / name).read_bytes()
        assert not (await other.attempt(": >> db")).stored.changed


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
async def test_a_secret_in_a_utf16_file_is_not_stored_or_shown_and_comes_back(box, encoding):
    texts = {"alone": TOKEN, "settings": f"key={TOKEN}\r\n", "late": "\ufeff" + "\u5831" * 5000 + TOKEN}
    for name, text in texts.items():
        (box.root / name).write_bytes(text.encode(encoding))
    shown = (await box.run("cat settings")).text

    assert "[secret]" in shown and "h" not in shown
    assert not any(b"hunter" in box.snapshot.read(name).replace(b"\0", b"") for name in texts)
    async with Box() as other:
        await other.load(box.snapshot.changes(), secrets={"TOKEN": TOKEN}, placeholder_tag="ours")
        assert {name: (other.root / name).read_bytes().decode(encoding) for name in texts} == texts


async def test_bytecode_that_holds_a_secret_is_left_out(box):
    await box.run("echo \"KEY = '$TOKEN'\" > config.py; echo KEY = 1 > plain.py")
    outcome = await box.run(f"{PYTHON} -m compileall -qb config.py plain.py")
    assert outcome.skipped_paths == ("config.pyc (it holds a secret)",)
    assert not (await box.run("true")).skipped_paths
    assert sorted(box.snapshot.entries) == ["config.py", "plain.py", "plain.pyc"]


async def test_a_mask_is_never_written_in_place_of_its_secret(box):
    await box.run("printf 'key=%s\\ndebug=0\\n' $TOKEN > .env")
    assert (await box.run(Read(path=".env"))).text == "1\tkey=[secret]\n2\tdebug=0"
    for operation in [
        Write(path=".env", content="key=[secret]\ndebug=1\n"),
        Write(path=".env.local", content="key=[secret]\n"),
        Edit(path=".env", old="key=[secret]\ndebug=0", new="key=[secret]\ndebug=1"),
        ApplyPatch(patch="*** Begin Patch\n*** Add File: .env.new\n+key=[secret]\n*** End Patch"),
        "cat > .env <<EOF\nkey=[secret]\nEOF",
    ]:
        outcome = await box.run(operation)
        assert not outcome.ok and "is only how" in outcome.text and not box.snapshot.changed
    assert (await box.run(Edit(path=".env", old="debug=0", new="debug=1"))).ok
    assert (box.root / ".env").read_text() == f"key={TOKEN}\ndebug=1\n"


async def test_colour_codes_inside_a_secret_do_not_reveal_it(box):
    assert (await box.run("echo $TOKEN | grep --color=always ter2")).text == "[secret]\n"
