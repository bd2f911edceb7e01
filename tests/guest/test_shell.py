import asyncio
import os
import re
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.errors import OutlastError
from outlast.guest.output import KEPT_BYTES
from outlast.guest.screen import Screen
from outlast.guest.secrets import Masker
from outlast.sandboxes.operations import Read, Shell
from tests.guest.harness import until


def kept_file(outcome):
    return Path(re.search(r" in (/\S+) …", outcome.text)[1])


async def test_output_and_exit_code(box):
    outcome = await box.run("pwd; [[ a == a ]] && echo bash >&2; exit 3")
    assert (outcome.text, outcome.ok, outcome.exit_code) == (f"{box.root}\nbash\n[exit code 3]", False, 3)
    assert "".join(box.output) == f"{box.root}\nbash\n"
    assert (await box.run("kill -9 $$")).exit_code == 137


async def test_nothing_waits_for_a_person(box):
    outcome = await box.run(
        'cat; read -r line; echo text | $PAGER; $EDITOR file; cat /dev/tty 2>&-; echo "$LANG"'
    )
    assert outcome.text == "text\nC.UTF-8\n"


async def test_script_of_many_megabytes(box):
    await box.check(f"cat > big <<'END'\n{'é' * 3_000_000}\nEND")
    assert box.snapshot.entries["big"].size == 6_000_001


async def test_git_can_commit_and_python_is_a_command(box):
    await box.check("git init -q . && git commit -q --allow-empty -m first && python -c pass")


async def test_timeout_ends_a_child_in_a_session_of_its_own(box):
    await box.run(Shell(script="setsid sh -c 'echo $$ > pid; exec sleep 100' & sleep 100", timeout_s=3))

    await box.check("while kill -0 $(cat pid) 2>/dev/null; do sleep 0.05; done")


async def test_timeout_ends_every_child(box):
    script = "trap '' TERM; printf word; timeout 100 sleep 100 & sleep 100 | sleep 100"
    outcome = await box.run(Shell(script=script, timeout_s=2))
    assert outcome.text.startswith("word\n[timed out after 2 s")
    assert (outcome.ok, outcome.exit_code) == (False, None)
    await until(lambda: not psutil.Process(box.process.pid).children(recursive=True))


async def test_a_background_job_can_be_read_and_waited_for(fresh):
    box = await fresh.load(secrets={"TOKEN": "hunter2"})
    job = "until [ -e go ]; do sleep 0.02; done; seq 100000; echo $TOKEN; exit 7"
    text = (await box.run(f"({job}) & echo started")).text
    log, wait = re.fullmatch(r"started\n\[.* goes to (\S+); `(wait \d+)` .*\]", text).groups()
    assert (await box.run(f"touch go; {wait}; echo $?; tail -2 {log}")).text == "7\n100000\n[secret]\n"
    assert (await box.run(wait)).exit_code == 7
    assert (await box.run("(exit 3) & wait $!; echo $? $BASH_ENV; true & wait")).text == "3\n"
    assert not psutil.Process(box.process.pid).children()


async def test_workdir(box):
    await box.run("mkdir -p a/b")
    for workdir, expected in [("a/b", box.root / "a/b"), ("~", box.home), (str(box.base), box.base)]:
        assert (await box.run(Shell(script="pwd", timeout_s=60, workdir=workdir))).text == f"{expected}\n"
    outcome = await box.run(Shell(script="touch never", timeout_s=60, workdir="missing"))
    assert not outcome.ok and "missing is not a directory" in outcome.text and not box.snapshot.changed


async def test_a_variable_can_extend_another(fresh):
    variables = {"V": "/tmp/v", "PATH": "${V}/bin:$PATH", "NEW": "src:$NEW", "PASSWORD": "pa$$word$x"}
    box = await fresh.load(variables=variables)
    path, *others = (await box.check("ls; printenv PATH NEW PASSWORD")).text.split()
    assert path.startswith("/tmp/v/bin:") and path.endswith(os.defpath) and others == ["src:", "pa$$word$x"]


async def test_a_progress_bar_does_not_hide_a_warning(box):
    bar = r"for n in {1..600}; do printf '\r%s %s' $n '##############################'; done"
    outcome = await box.run(f"{bar}; echo; echo warning; {bar}")
    assert outcome.text == f"600 {'#' * 30}\nwarning\n600 {'#' * 30}"


SCREENS = {
    "long line\rnew\n": "newg line\n",
    "long line\r\x1b[Knew\r\nnext\r\n": "new\nnext\n",
    "long line\x1b[2K\x1b[1Gnew": "new",
    "\x1b[1;31mré\x1b[0m \x1b]8;;http://x\x1b\\link\x1b(B": "ré link",
    "spin |\b/\b-": "spin -",
    "a 1%\nb 1%\n\x1b[2Aa 9%\nb 9%\nend\n": "a 9%\nb 9%\nend\n",
    "a\nb\nc\x1b[F\x1b[Jd": "a\nd",
    "line\n" * 500 + "x\ry": "line\n" * 500 + "y",
    "x" * 70_000 + "\n\x1b": "x" * 70_000 + "\n\x1b",
}


@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_output_is_what_a_terminal_would_show(size):
    for printed, shown in SCREENS.items():
        screen, data = Screen(), printed.encode()
        size *= 1 + len(data) // 10_000 * 100
        parts = [screen.feed(data[at : at + size]) for at in range(0, len(data), size)]
        assert b"".join([*parts, screen.flush()]).decode() == shown


async def test_five_kilobytes_pass_whole(box):
    assert (await box.run("printf '%05000d' 0")).text == "0" * 5000


async def test_long_output_is_cut_and_kept(box):
    outcome = await box.run("seq 100000")
    assert outcome.text.startswith("1\n2\n") and outcome.text.endswith("99999\n100000\n")
    assert kept_file(outcome).read_text().split() == [str(n) for n in range(1, 100001)]
    assert not box.snapshot.entries


async def test_200_megabytes_of_output(box):
    outcome = await box.run("echo start; head -c 200000000 /dev/zero; echo end; exit 1")
    assert outcome.text.startswith("start\n") and outcome.text.endswith("end\n[exit code 1]")
    assert len(outcome.text.encode()) < 16_500 and "the limit is 32 MiB" in outcome.text
    assert kept_file(outcome).stat().st_size == KEPT_BYTES
    assert psutil.Process(box.process.pid).memory_info().rss < 60 * 2**20


async def test_old_output_is_pruned(box):
    kept = [kept_file(await box.run("seq 10000")) for _ in range(10)]
    assert [path.exists() for path in kept] == [False] * 2 + [True] * 8


async def test_binary_output_and_a_split_character(box):
    assert (await box.run(r"printf '\xff\xfe\x00a'")).text == "\ufffd\ufffd\ufffda"
    text = (await box.run("printf a; yes € | head -20000 | tr -d '\\n'")).text
    assert text.startswith("a€") and text.endswith("€") and "\ufffd" not in text


async def test_secrets_are_usable_and_masked(fresh):
    box = await fresh.load(secrets={"TOKEN": "hunter2-hunter3"}, variables={"PLAIN": "seen"})
    split = await box.run('echo $PLAIN ${#TOKEN}; printf "${TOKEN:0:6}"; sleep 0.1; echo "${TOKEN:6}"')
    assert split.text == "".join(box.output) == "seen 15\n[secret]\n"
    long = await box.run("yes $TOKEN | head -10000 | tee file")
    read = await box.run(Read(path="file"))
    for text in (long.text, kept_file(long).read_text(), read.text, "".join(box.output)):
        assert "[secret]" in text and "hunter" not in text


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.lists(st.text("abc", max_size=5)))
def test_masking_does_not_depend_on_chunks(secrets, chunks):
    masker = Masker(secrets)
    streamed = b"".join(masker.feed(chunk.encode()) for chunk in chunks) + masker.flush()
    assert streamed.decode() == masker.mask("".join(chunks))


async def test_certificates_join_the_systems(fresh):
    box = await fresh.load(ca_certificates="OUR PEM\n")
    paths = set((await box.run("echo $SSL_CERT_FILE $REQUESTS_CA_BUNDLE $GIT_SSL_CAINFO")).text.split())
    [bundle] = [Path(path).read_text() for path in paths]
    system = Path("/etc/ssl/certs/ca-certificates.crt")
    assert bundle.endswith("OUR PEM\n")
    assert not system.exists() or bundle.startswith(system.read_text())


async def test_failed_setup_is_named_and_masked(fresh):
    with pytest.raises(OutlastError, match=r"bad \[secret\] \[exit code 2\]") as caught:
        await fresh.load(setup=("touch left", "echo bad $TOKEN; exit 2"), secrets={"TOKEN": "hunter2"})
    assert caught.value.kind == "setup_failed"
    await fresh.load(setup=("touch made",))
    await fresh.check("true")
    assert list(fresh.snapshot.entries) == ["made"]


async def test_output_arrives_while_the_command_runs(box):
    running = asyncio.create_task(box.run("echo early; until [ -e go ]; do sleep 0.02; done"))
    await until(lambda: box.output == ["early\n"])
    (box.root / "go").touch()
    assert (await running).ok
