"""A person's command, on pipes and on a terminal."""

import asyncio
from os import terminal_size

from tests.guest.harness import until

SIZE = terminal_size((91, 17))


async def test_pipes_carry_exact_bytes_and_the_exit_code(box):
    terminal, stdout, stderr = box.guest.terminal(), bytearray(), bytearray()
    data = bytes(range(256)) * 8000
    await terminal.start(["sh", "-c", 'cat; echo "$0" >&2; sleep 600 & exit 7', "$HOME; x"], None, SIZE)
    ending = asyncio.create_task(terminal.wait(stdout.extend, stderr.extend))
    await terminal.write(data)
    await terminal.end_input()
    assert (await ending, stdout, stderr) == (7, data, b"$HOME; x\n")


async def test_input_that_comes_after_the_end_loses_neither_output_nor_exit_code(box):
    terminal, output = box.guest.terminal(), bytearray()
    await terminal.start(["sh", "-c", "echo done; exit 3"], None, SIZE)
    for _ in range(4):  # This is more than the sockets and the pipe can hold.
        await terminal.write(bytes(2**20))
    await terminal.end_input()
    assert (await terminal.wait(output.extend, output.extend), output) == (3, b"done\n")


async def test_a_terminal_has_a_size_and_takes_ctrl_c(box):
    terminal, screen = box.guest.terminal(), bytearray()
    await terminal.start([], "xterm", SIZE)
    ending = asyncio.create_task(terminal.wait(screen.extend, screen.extend))
    await terminal.write(b"sh -c 'echo $TERM-$PAGER-$(stty size); exec sleep 600'\n")
    await until(lambda: b"xterm--17 91" in screen)
    await terminal.resize(terminal_size((50, 9)))
    await terminal.write(b"\x03")
    await until(lambda: b"^C" in screen)
    await terminal.write(b"stty size; exit 3\n")
    assert await ending == 3
    assert b"9 50" in screen


async def test_the_first_outcome_alone_lists_the_programs(box):
    assert "git" in (await box.run("true")).programs
    assert (await box.run("true")).programs == ()
