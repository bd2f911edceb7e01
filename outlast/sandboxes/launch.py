"""The commands that start the guest. They carry its source, so a sandbox needs nothing but Python."""

import ast
import base64
import io
import marshal
import tokenize
import zlib
from functools import cache
from importlib.resources import files

from outlast.sandboxes.provider import WORKSPACE

STATE_DIR = "/tmp/.outlast"
_ARGUMENT_BYTES = 100_000  # Linux refuses an argument of over 128 KiB.

# Imports `guest.*` from a bundle, compiling a module only when it is needed. The arguments before `--` hold
# the bundle, or name its file.
_BOOTSTRAP = """\
import marshal, sys
ModuleSpec = type(sys.__spec__)
end = sys.argv.index("--")
if sys.argv[1] == "--file":
    with open(sys.argv[2], "rb") as file:
        modules = marshal.loads(file.read())
else:
    import binascii, zlib
    modules = marshal.loads(zlib.decompress(binascii.a2b_base64("".join(sys.argv[1:end]))))
class Bundle:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=name == "guest") if name in modules else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(modules[module.__name__], vars(module))
sys.meta_path.insert(0, Bundle())
from guest.main import main
main(*sys.argv[end + 1 :])
"""


def serve_command(
    python: str = "python3",
    *,
    workspace: str = WORKSPACE,
    state_dir: str = STATE_DIR,
    listen_fd: int | None = None,
    abandoned_after_s: float | None = None,
    inventory_fd: int | None = None,
    bundle_file: str = "",
) -> list[str]:
    """Run the guest in the foreground, on an inherited listening socket or else on one in `state_dir`.

    With `abandoned_after_s`, it exits once no worker has been connected for that long.
    `inventory_fd` is an inherited file, opened to read and to append, that describes a kept workspace.
    `bundle_file` is where the sandbox has a read-only copy of `bundle()`, which makes the start quicker.
    """
    options = (
        "" if option is None else str(option) for option in (listen_fd, abandoned_after_s, inventory_fd)
    )
    return _command(
        python, ("--file", bundle_file) if bundle_file else _pieces(), "serve", workspace, state_dir, *options
    )


def relay_command(
    python: str = "python3", *, workspace: str = WORKSPACE, state_dir: str = STATE_DIR
) -> list[str]:
    """Join stdin and stdout to the guest, starting it if there is none, until stdin closes."""
    return _command(python, _pieces(), "relay", workspace, state_dir)


def _command(python: str, source: tuple[str, ...], *arguments: str) -> list[str]:
    # Python runs in isolated mode, so that no workspace file or variable can replace the standard library.
    return [python, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, *source, "--", *arguments]


@cache
def _pieces() -> tuple[str, ...]:
    text = base64.b64encode(zlib.compress(bundle(compiled=False), 9)).decode()
    return tuple(text[start : start + _ARGUMENT_BYTES] for start in range(0, len(text), _ARGUMENT_BYTES))


@cache
def bundle(*, compiled: bool) -> bytes:
    """The guest's modules. Compiled ones need a Python of the worker's own minor version."""
    modules = {}
    for file in sorted(files("outlast.guest").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".py"):
            module = f"guest.{file.name.removesuffix('.py')}".removesuffix(".__init__")
            source = file.read_text(encoding="utf-8")
            modules[module] = compile(source, module, "exec", optimize=2) if compiled else _bare(source)
    # Every Python that the guest runs on reads version 4 of marshal's format.
    return marshal.dumps(modules, 4)


def _bare(source: str) -> str:
    """Only the source that runs, on the same lines. Modal limits a command to 64 KiB."""
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = token.line[: token.start[1]].rstrip()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            lines[first:last] = [lines[first][: node.col_offset] + "0", *[""] * (last - first - 1)]
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse:
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            lines[first:last] = [""] * (last - first)
    # Drop the `0` that replaced the module's docstring, since no statement may precede `from __future__`.
    return "\n".join(lines).removeprefix("0")
