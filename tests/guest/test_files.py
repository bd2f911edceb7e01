import base64
import os
import re

import pytest

from outlast.sandboxes.operations import ApplyPatch, Edit, Read, ViewImage, Write
from tests.guest.harness import Box

BOM = b"\xef\xbb\xbf"

EDITS = [
    (BOM + b"a\r\nb\r\nc\r\n", "b", "x\ny", BOM + b"a\r\nx\r\ny\r\nc\r\n"),
    (BOM + b"a\r\nb\r\nc\r\n", "a\nb\n", "z\n", BOM + b"z\r\nc\r\n"),
    (b"a\r\nb\r\nc", "\nb", "", b"a\r\nc"),
    (b"a\r\nb\r\nc", "c", "c\nd", b"a\r\nb\r\nc\r\nd"),
    (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
    (b"a\r\nb\nc\r\n", "b", "x\ny", b"a\r\nx\ny\nc\r\n"),
    (b"a\nb", "a", "x", b"x\nb"),
    (b"a\nb\n\n", "b", "x", b"a\nx\n\n"),
    (b"caf\xe9 b\n", "b", "x", b"caf\xe9 x\n"),
    (b"caf\xe9 b\n", " b", ", x", b"caf\xe9, x\n"),
    ("表\\n".encode(), "\\", "/", "表/n".encode()),
]


async def test_edit_changes_nothing_but_its_anchor(box):
    file, link = box.root / "file", box.root / "link"
    file.touch(0o750)
    os.link(file, link)
    for before, old, new, after in EDITS:
        file.write_bytes(before)
        assert (await box.run(Edit(path="file", old=old, new=new))).ok
        assert box.snapshot.read("file") == box.snapshot.read("link") == link.read_bytes() == after
        assert box.snapshot.entries["file"].mode == 0o750


async def test_write_does_not_spoil_a_file_in_another_encoding(box):
    file = box.root / "file"
    file.write_bytes(b"caf\xe9\n")
    shown = (await box.run(Read(path="file"))).text.removeprefix("1\t")
    for content in (f"{shown}\ntea\n", "café\ntea\n"):
        outcome = await box.run(Write(path="file", content=content))
        assert not outcome.ok and "not UTF-8" in outcome.text and file.read_bytes() == b"caf\xe9\n"
    assert (await box.run(Write(path="file", content="tea\n"))).ok
    assert (await box.run(Write(path="file", content="café\n"))).ok


@pytest.mark.parametrize(
    ("text", "encoding"), [("表", "shift_jis"), ("功", "big5"), ("丄", "gbk"), ("ß", "gb18030")]
)
async def test_edit_does_not_replace_half_of_a_character(box, text, encoding):
    file, before = box.root / "file", text.encode(encoding)
    file.write_bytes(before)
    outcome = await box.run(Edit(path="file", old=chr(before[-1]), new="/", replace_all=True))
    assert not outcome.ok and "inside a character" in outcome.text and file.read_bytes() == before


async def test_write_to_a_directorys_path_makes_nothing(box):
    for path in ("new/", "new/.", "new/deeper/.."):
        outcome = await box.run(Write(path=path, content="x"))
        assert not outcome.ok and "names a directory" in outcome.text and not box.snapshot.changed


async def test_edit_refuses_a_missing_or_ambiguous_anchor(box):
    await box.run(Write(path="file", content="aaa\r\nb\r\nb\r\n"))
    for old, cause in [
        ("z", "not there"),
        ("b\n", "more than once"),
        ("aa", "more than once"),
        ("", "empty"),
    ]:
        outcome = await box.run(Edit(path="file", old=old, new="x"))
        assert not outcome.ok and cause in outcome.text and not box.snapshot.changed
    await box.run(Edit(path="file", old="b\n", new="c\nd\n", replace_all=True))
    assert box.snapshot.read("file") == b"aaa\r\nc\r\nd\r\nc\r\nd\r\n"


async def test_a_missed_anchor_shows_the_nearest_match(box):
    await box.run(Write(path="file", content="import os\r\n\r\ndef f(a, b):\r\n    return a + b\r\n"))
    for old, nearest in [
        ("return  a + b", "line 4:\n4\t    return a + b"),
        ("f(a,  b)", "line 3:\n3\tdef f(a, b):"),
        ("def f(a, c):\n\treturn a + b\n", "line 3:\n3\tdef f(a, b):\n4\t    return a + b"),
        ("improt os", "line 1:\n1\timport os"),
    ]:
        assert (await box.run(Edit(path="file", old=old, new="x"))).text.endswith(nearest)


async def test_a_path_means_what_it_means_in_the_shell(box):
    for path in ("~/.toolrc", "$HOME/a", "${HOME}/b", "routes/$HOME.tsx", "$id/~"):
        assert (await box.run(Write(path=path, content="x"))).ok
    assert sorted(box.overlays["home"].entries) == [".toolrc", "a", "b"]
    assert sorted(box.snapshot.entries) == ["$id", "$id/~", "routes", "routes/$HOME.tsx"]
    assert (await box.run(Read(path="~/.toolrc"))).text == "1\tx"


async def test_a_very_long_line_can_be_read_to_its_end(box):
    line = "".join(f"{number}€" for number in range(10_000))
    (box.root / "file").write_text(line)
    seen, column = "", 1
    while column:
        text = (await box.run(Read(path="file", column=column))).text
        cut = re.search(rf" \[… line cut: it has {len(line.encode()):,} bytes; .* column (\d+)\]$", text)
        seen, column = seen + text[2 : cut and cut.start()], cut and int(cut[1])
    assert seen == line


async def test_on_a_full_disk_the_old_file_stays_and_rm_works():
    async with Box(disk_bytes=2**20) as box:
        await box.load()
        await box.run("echo old > file; cat /dev/zero > ~/.cache")
        large = "x" * 100_000
        for operation in (
            Write(path="file", content=large),
            Write(path="new", content=large),
            Edit(path="file", old="old", new=large),
            ApplyPatch(
                patch=f"*** Begin Patch\n*** Delete File: file\n*** Add File: a/b\n+{large}\n*** End Patch"
            ),
        ):
            outcome = await box.run(operation)
            assert "No space left" in outcome.text and not box.snapshot.changed
        assert (await box.run("cat file; rm ~/.cache")).text == "old\n"
        assert (await box.run(Write(path="file", content=large))).ok


async def test_write_makes_parents_and_read_shows_a_window(box):
    await box.run(Write(path="a/b/file", content="\ufeffone\r\ntwo\r\nthree"))
    assert (await box.run(Read(path="a/b/file"))).text == "1\tone\n2\ttwo\n3\tthree"
    window = await box.run(Read(path=f"{box.root}/a/b/file", offset=2, limit=1))
    assert window.text == "2\ttwo\n[… more follows: read on with offset 3]"
    assert "ends at line 3" in (await box.run(Read(path="a/b/file", offset=4))).text


async def test_read_is_bounded(box):
    (box.root / "wide").write_text(("x" * 1_000_000 + "\n") * 20)
    (box.root / "binary").write_bytes(b"a\0b")
    text = (await box.run(Read(path="wide", limit=10**9))).text
    assert len(text) < 50_000 and "line cut" in text and "read on with offset" in text
    assert "binary file of 3 bytes" in (await box.run(Read(path="binary"))).text


@pytest.mark.parametrize("path", ["fifo", ".", "/dev/zero", "nul\0", "fifo/below"])
async def test_what_is_no_file_gets_an_error(box, path):
    os.mkfifo(box.root / "fifo")
    edit = Edit(path=path, old="a", new="b")
    for operation in (Read(path=path), Write(path=path, content="x"), edit, ViewImage(path=path)):
        outcome = await box.run(operation)
        assert not outcome.ok and outcome.text.startswith("Error: ")


async def test_a_path_from_the_top_of_the_repository_gets_a_hint(box):
    await box.run(Write(path="repo/src/a.py", content="a"))
    patch = ApplyPatch(patch="*** Begin Patch\n*** Update File: src/a.py\n@@\n-a\n+b\n*** End Patch")
    for operation in (Read(path="src/a.py"), Edit(path="src/a.py", old="a", new="b"), patch):
        assert (await box.run(operation)).text.endswith("Do you mean repo/src/a.py?")
    assert (await box.run(Read(path="src/b.py"))).text.endswith("No such file or directory.")


async def test_images_are_known_by_content(box):
    images = {
        "png": b"\x89PNG\r\n\x1a\n",
        "jpeg": b"\xff\xd8\xff",
        "gif": b"GIF89a",
        "webp": b"RIFF\n\0\0\0WEBP",
    }
    for name, data in images.items():
        (box.root / "image").write_bytes(data)
        image = (await box.run(ViewImage(path="image"))).image
        assert (image.media_type, base64.b64decode(image.base64)) == (f"image/{name}", data)
    for data, cause in [(b"<svg/>", "not a PNG"), (images["png"] + bytes(5 * 2**20), "over 5 MiB")]:
        (box.root / "image").write_bytes(data)
        outcome = await box.run(ViewImage(path="image"))
        assert outcome.image is None and cause in outcome.text
