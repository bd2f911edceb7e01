import json

import pytest

from outlast import Limits, OutlastError
from outlast.client.batch import read_batch
from outlast.core.jsonl import BadLines

LINES = [
    {"prompt": "Café\u2028one", "files": ["data.csv"], "limits": {"turns": 3}},
    {"prompt": "two", "id": 7, "agent": "coder", "verify": "true"},
    {"prompt": "three"},
    {"prompt": "three"},
]


def saved(path, lines, **options):
    path.parent.mkdir(exist_ok=True)
    (path.parent / "data.csv").write_text("a\n")
    path.write_text("".join(json.dumps(line, **options) + "\n" for line in lines))
    return path


def ids(path, **options):
    return [task.id for task in read_batch(path, **options)]


@pytest.fixture
def file(tmp_path):
    return saved(tmp_path / "tasks.jsonl", LINES, ensure_ascii=False)


def test_fields_and_paths_from_the_files_directory(file):
    first, second, *_ = read_batch(file)
    assert (first.prompt, first.limits) == ("Café\u2028one", Limits(turns=3))
    assert first.manifest.entries["data.csv"].path == file.parent / "data.csv"
    assert (second.id, second.line, second.agent, second.verify) == ("7", 2, "coder", "true")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \t\n"),
        lambda text: text.replace("\n", "\n\ufeff").rstrip(),
        lambda text: text.rstrip(),
        lambda text: text.replace('"three"', '" three "').replace('"coder"', '"coder "'),
        lambda text: text.replace("é", "e\u0301"),
        lambda text: text.replace("data.csv", "./data.csv").replace('"turns": 3', '"turns": 9'),
        lambda text: text.replace('"three"', '"three", "id": null, "agent": "", "files": [], "limits": null'),
    ],
)
def test_saving_the_file_another_way_changes_no_id(file, resave):
    before = ids(file)
    file.write_bytes(resave(file.read_text()).encode())
    assert ids(file, agents=["coder"]) == before


def test_ids_survive_edits_and_tell_lines_and_batches_apart(file, tmp_path, monkeypatch):
    before = ids(file)
    assert len(set(before)) == 4
    saved(file, [{"prompt": "new"}, *reversed(LINES)], sort_keys=True, separators=(",", ":"))
    monkeypatch.chdir(tmp_path)
    assert set(ids(file.relative_to(tmp_path))[1:]) == set(before)

    twin = saved(tmp_path / "other" / "tasks.jsonl", LINES)
    assert set(ids(twin)) & set(before) == {"7"}
    assert set(ids(twin, name="nightly")) < set(ids(file, name="nightly"))


def test_every_bad_line_is_named(file):
    bad = {
        b'{"prompt": "cut': "not JSON",
        b"# a comment": "no list, comment or fence",
        b'["a list"]': "not a JSON object",
        b'{"promt": "typo"}': "no field 'promt'; the fields are: prompt, id",
        b'{"fork": "t", "files": ["data.csv"]}': "takes no `files`",
        b'{"fork": "t", "step": -1}': "step",
        b'{"prompt": "a", "step": 0}': "for a line with `fork`",
        b'{"prompt": " "}': "prompt is empty",
        b'{"prompt": "a", "prompt": "b"}': "given twice",
        b'{"prompt": "caf\xe9"}': "not UTF-8",
        b'{"prompt": "a", "files": ["gone.csv"]}': "cannot read 'gone.csv'",
        b'{"prompt": "a", "files": [""]}': "cannot read ''",
        b'{"prompt": "a", "limits": {"turns": 0}}': "limits.turns",
        b'{"prompt": "a", "agent": "nobody"}': "no agent is named 'nobody'",
        b'{"prompt": "a", "id": "a\\u001b[2J"}': "printable",
        b'{"prompt": "a", "id": "1"}': "also on line 1",
        b'{"prompt": ' + b"[" * 100_000: "nested too deeply",
    }
    file.write_bytes(b"\r\n".join([b'{"prompt": "good", "id": 1}', b"", *bad]))
    with pytest.raises(BadLines) as error:
        read_batch(file, agents=["coder"])
    for number, (problem, cause) in enumerate(zip(error.value.problems, bad.values(), strict=True), 3):
        assert problem.startswith(f"line {number}: ") and cause in problem


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n\n", "is empty"),
        ('{"prompt": "a"}\n'.encode("utf-16"), "save the file as UTF-8"),
        (None, "No such"),
    ],
)
def test_files_that_hold_no_batch(tmp_path, content, cause):
    if content:
        (tmp_path / "tasks.jsonl").write_bytes(content)
    with pytest.raises(OutlastError, match=cause):
        read_batch(tmp_path / "tasks.jsonl")
