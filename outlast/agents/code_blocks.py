"""The runnable code in a reply's Markdown."""

from dataclasses import dataclass

from markdown_it import MarkdownIt

from outlast.core.text import digest

_PYTHON = {"python", "python3", "py"}
_SHELL = {"sh", "bash", "shell"}


@dataclass(frozen=True)
class CodeBlock:
    language: str
    code: str

    @property
    def command(self) -> str:
        """The block as a shell command, so that the shell's approvals and guardrails cover it."""
        if self.language == "shell":
            return self.code
        end = f"END_{digest(self.code, 8)}"
        # The code runs from a file, so that a traceback shows its lines.
        return (
            f"cat > /tmp/code_block.py <<'{end}'\n{self.code}\n{end}\n"
            'PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" python3 -u /tmp/code_block.py'
        )


def code_blocks(text: str) -> list[CodeBlock]:
    blocks = []
    for token in MarkdownIt().parse(text):
        language = next(iter(token.info.lower().split()), "")
        if token.type == "fence" and language in _PYTHON | _SHELL and token.content.strip():
            blocks.append(CodeBlock("python" if language in _PYTHON else "shell", token.content.rstrip("\n")))
    return blocks
