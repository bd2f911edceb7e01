import pytest

from outlast.guest.patch import apply_patch
from outlast.guest.secrets import Secrets
from outlast.sandboxes.operations import ApplyPatch

BOM = b"\xef\xbb\xbf"
TWINS = b"def a():\n    return 1\n\ndef b():\n    return 1\n"


def patch(body):
    return f"*** Begin Patch\n{body}\n*** End Patch\n"


def contents(root):
    return {str(path.relative_to(root)): path.is_file() and path.read_bytes() for path in root.rglob("*")}


UPDATES = {
    "context": (b"a\nb\nc\n", "@@\n a\n-b\n+x\n c", b"a\nx\nc\n"),
    "no @@": (b"a\nb\n", "-a\n+x", b"x\nb\n"),
    "BOM and CRLF": (BOM + b"a\r\nb\r\n", "@@\n-a\n+x\n+y\n b", BOM + b"x\r\ny\r\nb\r\n"),
    "mixed endings": (b"a\r\nb\nc\r\n", "@@\n-b\n+x", b"a\r\nx\nc\r\n"),
    "no last newline": (b"a\r\nb", "@@\n b\n+c", b"a\r\nb\r\nc"),
    "not UTF-8": (b"caf\xe9\nb\n", "@@\n-b\n+x", b"caf\xe9\nx\n"),
    "form feed": (b"a\x0cb\nc\n", "@@\n-c\n+x", b"a\x0cb\nx\n"),
    "anchor": (TWINS, "@@ def b():\n-    return 1\n+    return 2", TWINS[:-2] + b"2\n"),
    "part of a line": (TWINS, "@@ def b\n-    return 1\n+    return 2", TWINS[:-2] + b"2\n"),
    "anchor as context": (TWINS, "@@ def b():\n def b():\n-    return 1\n+    return 2", TWINS[:-2] + b"2\n"),
    "two anchors": (b"A\nf\n1\nB\nf\n1\n", "@@ B\n@@ f\n-1\n+2", b"A\nf\n1\nB\nf\n2\n"),
    "one anchor twice": (b"f\n1\n2\n", "@@ f\n-1\n+x\n@@ f\n-2\n+y", b"f\nx\ny\n"),
    "line numbers": (b"a\nb\n", "@@ -1,2 +1,2 @@\n a\n-b\n+x", b"a\nx\n"),
    "line numbers choose": (TWINS, "@@ -5 +5 @@\n-    return 1\n+    return 2", TWINS[:-2] + b"2\n"),
    "miscounted lines": (TWINS, "@@ -9,1 +9,1 @@\n-    return 1\n+    return 2", TWINS[:-2] + b"2\n"),
    "additions at a line number": (b"a\nc\n", "@@ -1,0 +2 @@\n+b", b"a\nb\nc\n"),
    "end of file": (b"a\nb\na\n", "@@\n-a\n+x\n*** End of File", b"a\nb\nx\n"),
    "only additions": (b"a\n", "@@\n+b", b"a\nb\n"),
    "additions at an anchor": (b"a\nc\n", "@@ a\n+b", b"a\nb\nc\n"),
    "exact before loose": (b"  a\na \na\n", "@@\n-a\n+x", b"  a\na \nx\n"),
    "loose context is kept": (b"\ta \nb\n", "@@\n a\n-b\n+x", b"\ta \nx\n"),
    "blank between hunks": (b"a\nb\n\nc\n", "@@\n-a\n+x\n\n@@\n b\n\n-c\n+y\n", b"x\nb\n\ny\n"),
    "removal without indentation": (b"a\n  b\nc\n", "@@\n-b", b"a\nc\n"),
    "anchor without indentation": (b"  f:\n    a\n", "@@ f:\n+    b", b"  f:\n    b\n    a\n"),
    "look-alikes": ("it\u2019s\nb\n".encode(), "@@\n it's\n-b\n+x", "it\u2019s\nx\n".encode()),
}


@pytest.mark.parametrize("before, hunks, after", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_update(tmp_path, before, hunks, after, newline):
    (tmp_path / "file").write_bytes(before)
    text = patch(f"*** Update File: file\n{hunks}").replace("\n", newline)
    assert apply_patch(text, str(tmp_path), {}, Secrets())[0]
    assert (tmp_path / "file").read_bytes() == after


METHOD = b"class A:\n    def f(self):\n        x = 1\n        return x\n"


@pytest.mark.parametrize(
    "hunk",
    [
        "@@ def f(self):\n-x = 1\n+x = 2\n return x",
        "@@\n def f(self):\n-    x = 1\n+    x = 2",
        "@@\n-\t\tx = 1\n+\t\tx = 2",
        "@@\n x = 1\n+x += 1",
        "@@ def f(self):\n+    y = 0",
    ],
)
def test_new_lines_that_would_be_indented_wrongly_are_refused(tmp_path, hunk):
    (tmp_path / "a.py").write_bytes(METHOD)
    ok, text = apply_patch(patch(f"*** Update File: a.py\n{hunk}"), str(tmp_path), {}, Secrets())
    assert not ok and "another indentation" in text and "\t    " in text.partition("nearest match")[2]
    assert (tmp_path / "a.py").read_bytes() == METHOD


def test_the_model_is_told_if_a_hunk_fits_in_two_places(tmp_path):
    (tmp_path / "a.py").write_bytes(TWINS)
    change = patch("*** Update File: a.py\n-    return 1\n+    return 2")
    first, second = (apply_patch(change, str(tmp_path), {}, Secrets())[1] for _ in range(2))
    assert "applied at line 2, but its lines were also at line 5" in first and "Note" not in second


@pytest.mark.parametrize(
    "hunk, notes",
    [("@@ f\n-1\n+2", 1), ("@@ f\n+0", 1), ("@@ A\n-1\n+2", 0), ("@@ A\n@@ f\n-1\n+2", 0), ("@@ A\n+0", 0)],
)
def test_the_model_is_told_if_an_anchor_does_not_single_out_a_place(tmp_path, hunk, notes):
    (tmp_path / "file").write_bytes(b"A\nf\n1\nB\nf\n1\n")
    ok, text = apply_patch(patch(f"*** Update File: file\n{hunk}"), str(tmp_path), {}, Secrets())
    assert ok and text.count("also at line") == notes


@pytest.mark.parametrize(
    "hunks",
    [
        "@@ def b():\n-    return 1\n+    return 2\n@@ def a():\n-    return 1\n+    return 3",
        "@@ def b():\n-    return 1\n+    return 2\n@@ def a():\n+    x = 0",
        "@@ def c():\n@@ def a():\n-    return 1\n+    return 3",
    ],
)
def test_a_hunk_that_is_out_of_order_does_not_change_another_function(tmp_path, hunks):
    before = TWINS + b"\ndef c():\n    return 1\n"
    (tmp_path / "a.py").write_bytes(before)
    ok, text = apply_patch(patch(f"*** Update File: a.py\n{hunks}"), str(tmp_path), {}, Secrets())
    assert (tmp_path / "a.py").read_bytes() == before
    assert not ok and "not below the hunk before them" in text


GOOD = "*** Add File: d/new\n+n\n*** Delete File: b\n*** Update File: a\n*** Move to: e/moved\n@@\n-one\n+1\n"
MISTAKES = {
    "*** Update File: c\n@@\n-three  x\n+3": "nearest match is at line 1",
    "*** Update File: c\n@@ def missing\n-three\n+3": "def missing",
    "*** Update File: missing\n@@\n-a\n+b": "missing: No such file",
    "*** Delete File: no/such": "No such file",
    "*** Delete File: d": "it is a directory",
    "*** Add File: c/below\n+x": "Not a directory",
    "*** Update File: c\n*** Move to: d/new": "exists",
    "*** Update File: c": "no change",
    "*** Update File: c\n@@\n three": "no change",
    "*** Add File: c\n+3": "c: it exists",
    "*** Add File: d/new\n+again": "d/new: it exists",
    "*** Add File: f\nno plus": "line 11 of the patch",
}


@pytest.mark.parametrize("bad, cause", MISTAKES.items())
def test_a_patch_with_one_mistake_changes_nothing(tmp_path, bad, cause):
    for name, text in {"a": "one\n", "b": "two\n", "c": "three\n"}.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    ok, text = apply_patch(patch(GOOD + bad), str(tmp_path), {}, Secrets())
    assert not ok and cause in text and contents(tmp_path) == before


@pytest.mark.parametrize(
    "text", ["", "*** Begin Patch\n*** Add File: a\n+cut of", patch(""), "--- a\n+++ b\n"]
)
def test_what_is_no_whole_patch_is_refused(tmp_path, text):
    assert not apply_patch(text, str(tmp_path), {}, Secrets())[0] and not contents(tmp_path)


async def test_it_is_a_tool_and_a_command(box):
    await box.check("echo one > a; chmod 750 a; touch b")
    outcome = await box.run(ApplyPatch(patch=patch(GOOD)))
    assert outcome.text.splitlines()[1:] == ["A d/new", "D b", "M e/moved"]
    assert contents(box.root) == {"d": False, "d/new": b"n\n", "e": False, "e/moved": b"1\n"}
    assert box.snapshot.entries["e/moved"].mode == 0o750

    update = patch("*** Update File: moved\n-1\n+é")
    await box.check(f"cd e && apply_patch <<'EOF'\n{update}EOF")
    assert box.snapshot.read("e/moved").decode() == "é\n"
    again = await box.run(f"cd e && apply_patch '{update}'")
    assert again.exit_code == 1 and "changed nothing" in again.text
