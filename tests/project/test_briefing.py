"""AGENTS.md, skills and repositories, as a model is told about them."""

import json

import pytest

from outlast.agents.project import Briefing, mentioned_paths
from outlast.agents.project.briefing import MAX_INSTRUCTION_BYTES
from outlast.agents.project.skills import front_matter
from outlast.core.conversation import Reply, ToolCall
from outlast.storage.snapshots import Change, Snapshot, Snapshots
from outlast.storage.stores import open_store

SKILL = "---\nname: release\ndescription: Use when: shipping.\nallowed-tools: shell\n---\nSecret steps.\n"


@pytest.fixture
def briefing(tmp_path):
    snapshots = Snapshots(open_store(str(tmp_path)))

    def make(files, links=(), context=()):
        data = {path: text if isinstance(text, bytes) else text.encode() for path, text in files.items()}
        snapshot = snapshots.write_files("t", Snapshot(), data)
        symlinks = [Change(path, "symlink", 0o777, target=target) for path, target in dict(links).items()]
        return Briefing(snapshots, snapshots.extend("t", snapshot, symlinks), context, ["hunter2hunter2"])

    return make


def bodies(messages):
    return {message.by: message.text.split("\n\n", 1)[-1] for message in messages}


def test_skills_are_found_in_either_folder_and_in_groups(briefing):
    files = {
        ".agents/skills/release/SKILL.md": SKILL,
        ".claude/skills/review/SKILL.md": "",
        ".claude/skills/review/examples/SKILL.md": "Part of the skill above.",
        ".claude/skills/data/sql/migrate/SKILL.md": "",
    }
    links = {".claude/skills/release": "../../.agents/skills/release", ".claude/skills/loop": "."}
    [message] = briefing(files, links).at_start()
    assert [line.split()[1] for line in message.text.splitlines()[1:]] == ["release", "migrate", "review"]


def test_an_instruction_file_brings_the_files_that_it_imports(briefing):
    text = "See @docs/rules.md. Ask @ann, a@b.md, or @/etc/passwd. `@b.md`\n```\n@b.md\n```"
    files = {
        "CLAUDE.md": text,
        "docs/rules.md": "Tabs. @more.md @../CLAUDE.md",
        "docs/more.md": "LF.",
        "b.md": "No.",
    }
    assert bodies(briefing(files).at_start()) == {
        "CLAUDE.md": f"{text}\n\n[Imported from /workspace/docs/rules.md]\nTabs. @more.md @../CLAUDE.md\n\n"
        "[Imported from /workspace/docs/more.md]\nLF."
    }


def test_imports_share_the_room_for_instructions(briefing):
    files = {f"{n}.md": "A rule.\n" * 2000 for n in range(5)}
    [message] = briefing(files | {".claude/CLAUDE.md": " ".join(f"@../{name}" for name in files)}).at_start()
    assert len(message.text) < MAX_INSTRUCTION_BYTES + 1000
    assert message.text.endswith(
        "4.md]\n[The rest does not fit here. Read it from line 1 before you work there.]"
    )


def test_the_start_tells_of_each_project_and_not_of_its_subdirectories(briefing):
    files = {
        "repo/.git/HEAD": "ref: refs/heads/fix/login\n",
        "repo/.git/MERGE_HEAD": "0" * 40,
        "repo/AGENTS.md": "Use tabs. hunter2hunter2",
        "repo/CLAUDE.md": "Not this.",
        "repo/.agents/skills/release/SKILL.md": SKILL,
        "repo/.agents/skills/bare/SKILL.md": "No front matter.",
        "repo/api/AGENTS.md": "Later.",
        "repo/vendor/lib/.git": "gitdir: ../../.git/modules/lib",
        "notes/AGENTS.override.md": " \n",
        "notes/CLAUDE.md": "Be brief.",
        "deep/down/.git/HEAD": "a1" * 20,
        "deep/down/AGENTS.override.md": "Mine.",
        "deep/down/AGENTS.md": "Theirs.",
    }
    assert bodies(briefing(files).at_start()) == {
        "deep/down/.git": "/workspace/deep/down is a git repository. "
        "The task began on no branch, at commit a1a1a1a1a1a1.",
        "repo/.git": "/workspace/repo is a git repository. The task began on its branch fix/login. "
        "A merge was unfinished.",
        "deep/down/AGENTS.override.md": "Mine.",
        "repo/AGENTS.md": "Use tabs. [secret]",
        "repo/.agents/skills": "The project has these skills. When one fits your work, read its file and "
        "follow it.\n- bare (/workspace/repo/.agents/skills/bare/SKILL.md)\n"
        "- release (/workspace/repo/.agents/skills/release/SKILL.md): Use when: shipping.",
        "notes/CLAUDE.md": "Be brief.",
    }


def test_nested_files_come_once_from_the_top_down(briefing):
    files = {path: path for path in ["AGENTS.md", "a/AGENTS.md", "a/b/CLAUDE.md", "node_modules/x/AGENTS.md"]}
    first = briefing(files).at_start()
    paths = ["a/b/new.py", "node_modules/x/index.js", "missing/file"]
    nested = briefing(files, context=first).for_paths(paths)
    assert [message.by for message in [*first, *nested]] == ["AGENTS.md", "a/AGENTS.md", "a/b/CLAUDE.md"]
    assert briefing(files, context=[*first, *nested]).for_paths(paths) == []


def test_symlinks_are_followed_inside_the_workspace_alone(briefing):
    files = {"a/docs/rules.md": "Rules.", "a/.claude/skills/release/SKILL.md": SKILL, "etc/passwd": "No."}
    links = {
        "a/AGENTS.md": "docs/rules.md",
        "a/.agents/skills": "../.claude/skills",
        "b/AGENTS.md": "/etc/passwd",
        "c/AGENTS.md": "AGENTS.md",
    }
    told = bodies(briefing(files, links).at_start())
    assert list(told) == ["a/AGENTS.md", "a/.agents/skills"]
    assert told["a/AGENTS.md"] == "Rules."


def test_a_file_saved_on_windows_reads_the_same(briefing):
    files = {"AGENTS.md": "# Règles\n\nUse tabs.\n", ".agents/skills/release/SKILL.md": SKILL}
    saved = {path: text.replace("\n", "\r\n").encode("utf-8-sig") for path, text in files.items()}
    assert briefing(saved).at_start() == briefing(files).at_start()
    assert "not UTF-8" in briefing({"AGENTS.md": "Use tabs.".encode("utf-16")}).at_start()[0].text


def test_the_size_bound_covers_all_files_and_says_where_to_read_on(briefing):
    files = {"AGENTS.md": f"{'x' * 99}\n" * 50_000, "a/AGENTS.md": "No room."}
    first = briefing(files).at_start()
    lines = MAX_INSTRUCTION_BYTES // 100
    assert first[0].text.count("x" * 99) == lines
    assert f"from line {lines + 1} " in first[0].text
    [nested] = briefing(files, context=first).for_paths(["a"])
    assert "from line 1 " in nested.text
    assert "No room." not in nested.text


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Use when: it fails: twice", "Use when: it fails: twice"),
        ('"Say \\"hi\\": caf\\u00e9"  # why', 'Say "hi": café'),
        ("'It''s: this'", "It's: this"),
        (">-\n  Folded\n\n  note: text", "Folded note: text"),
        ("|\n\tKept\n\tlines", "Kept lines"),
        ("\n  On the\n  next line", "On the next line"),
        ('"Quoted" only at "the ends"', '"Quoted" only at "the ends"'),
    ],
)
def test_front_matter(written, meant):
    text = (
        f"\n--- \ndescription: {written}\n# A comment\nmetadata:\n  name: inner\nname: outer\n---\nname: body"
    )
    fields = front_matter(text)
    assert (fields["description"], fields["name"]) == (meant, "outer")


@pytest.mark.parametrize(
    ("arguments", "named", "not_named"),
    [
        ({"path": "/workspace/a/b.py", "content": "c/d"}, "a/b.py", "c/d"),
        ({"command": "cd a && pytest 'b c/test.py' -q"}, "a/b c/test.py", "b c/test.py"),
        ({"command": "pytest b/test.py::one", "workdir": "a"}, "a/b/test.py", "b"),
        ({"command": "cd /tmp; cat b /workspace/c"}, "c", "b"),
        ({"patch": "*** Begin Patch\n*** Update File: a/b c.py\n@@\n+docs\n"}, "a/b c.py", "docs"),
    ],
)
def test_the_paths_that_a_call_names(arguments, named, not_named):
    calls = [ToolCall(id="1", name="any", arguments=text) for text in ("{broken", json.dumps(arguments))]
    paths = mentioned_paths(Reply(calls=calls))
    assert named in paths
    assert not_named not in paths
