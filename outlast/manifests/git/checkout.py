"""A working tree as git sees it, and the `.git` that it gets in the workspace.

That `.git` is built first, with our own configuration, and every git command here uses it. So nothing that
the original's configuration or hooks name is ever run, and git gives the same answers here as in the sandbox.
"""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from outlast.manifests.git import config, lfs, patterns
from outlast.manifests.git.command import NO_USER_CONFIG, GitCommand, nul_joined
from outlast.manifests.git.objects import reachable_files
from outlast.manifests.git.repository import LocalRepository
from outlast.manifests.paths import is_plain

FOLDER_BASE = "OUTLAST_FOLDER_BASE"
"""A file in a folder's `.git`. It names the larger repository's commit from which the folder was cut."""
ATTRIBUTES = "info/inherited-attributes"
FOLDER_KEYS = (*config.FORMAT_KEYS, "core.filemode", "core.symlinks", "core.autocrlf", "core.eol")


class GitDirectory:
    """A new git directory that borrows a repository's objects until it is sealed."""

    def __init__(self, path: Path, settings: config.Config, object_dirs: Iterable[Path]) -> None:
        self.path = path
        self.settings = settings
        self.object_dirs = list(object_dirs)
        self.borrowed: dict[str, Path] = {}
        """The needed files of `object_dirs`, by their names there. `keep_only_reachable` fills this."""
        for name in ("objects/info", "objects/pack", "refs", "info"):
            (path / name).mkdir(parents=True)
        self.write("HEAD", "ref: refs/heads/main\n")
        self.write("config", config.render(settings))
        self.write("objects/info/alternates", "".join(f"{directory}\n" for directory in self.object_dirs))

    @classmethod
    def copy_of(cls, repository: LocalRepository, path: Path, original: config.Config) -> "GitDirectory":
        copy = cls(path, config.portable(original), repository.object_dirs())
        repository.copy_state(path)
        setting = dict(original).get
        ignores = repository.patterns("ignore", setting("core.excludesfile")), repository.excludes()
        copy.write("info/exclude", "\n".join(os.fsdecode(text).removeprefix("\ufeff") for text in ignores))
        copy.write(ATTRIBUTES, os.fsdecode(repository.patterns("attributes", setting("core.attributesfile"))))
        return copy

    def git(self, work_tree: Path, directory: Path, **options: str) -> GitCommand:
        variables = {**NO_USER_CONFIG, "GIT_DIR": str(self.path), "GIT_WORK_TREE": str(work_tree)}
        return GitCommand(
            directory, variables, {"core.attributesFile": str(self.path / ATTRIBUTES), **options}
        )

    def write(self, name: str, text: str) -> None:
        (self.path / name).write_bytes(os.fsencode(text))

    def keep_only_reachable(self, git: GitCommand) -> None:
        self.borrowed = reachable_files(git, self.path, self.object_dirs)

    def seal(self, *settings: tuple[str, str]) -> None:
        """Make the directory ready for the sandbox. After this, git must not use it on this machine."""
        (self.path / "objects/info/alternates").unlink()
        self.write("config", config.render([*self.settings, *settings]))


class Checkout:
    def __init__(self, root: Path, top: Path, repository: LocalRepository | None, scratch: Path) -> None:
        """`root` is `top`, the top of the working tree, or a folder of it.

        `repository` is None if the `.git` is missing or broken. The `.gitignore` files then still count.
        """
        self.root, self.top, self._scratch = root, top, scratch
        self._original = repository.config() if repository else []
        self._copy = (
            GitDirectory.copy_of(repository, scratch / "copy", self._original)
            if repository
            else GitDirectory(scratch / "copy", [], [])
        )
        # These settings describe this machine's disk, so they apply here but are not passed to the sandbox.
        self.ignores_case = config.is_true(self._original, "core.ignorecase")
        self.precomposes = config.is_true(self._original, "core.precomposeunicode")
        self._git = self._copy.git(top, root, **{"core.ignoreCase": str(self.ignores_case)})
        if (self._copy.path / "index").exists():
            # Rewrite the index as one file that lists every path, since `diff` reads it to learn what is
            # tracked.
            self._git.run("update-index", "--no-split-index", "--no-untracked-cache", "--force-write-index")
            for shared in self._copy.path.glob("sharedindex.*"):
                shared.unlink()
        self.tracked = set(self._git.names("ls-files", "-z"))
        others = self._git.names("ls-files", "-z", "--others", "--exclude-standard")
        self.untracked = {name.removesuffix("/") for name in others}
        """A repository inside this one is listed as one name."""
        self._lfs_files = self._filtered_by("lfs")

    def lfs_pointers(self) -> list[str]:
        """The files whose content was never downloaded."""
        return [name for name in self._lfs_files if lfs.is_pointer(self.root / name)]

    def modified(self) -> list[str]:
        """The tracked files with uncommitted changes. Call this before `for_sandbox`."""
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=no", "--ignore-submodules=all")
        rows = (self._git.ask("status", *options, "--", ".") or "").split("\0")[:-1]
        return [os.path.relpath(self.top / row[3:], self.root) for row in rows]

    def visible(self, paths: list[str]) -> list[str]:
        """The files at or below these paths that git does not ignore. All are relative to `top`."""
        git = replace(self._git, directory=self.top)
        return git.names("--literal-pathspecs", "ls-files", "-zco", "--exclude-standard", "--", *paths)

    def for_sandbox(self) -> GitDirectory:
        result = self._copy if self.root == self.top else self._cut_out_folder()
        git = result.git(self.root, self.root)
        result.keep_only_reachable(git)
        # The sandbox lacks filters such as git-crypt. Files that use one would look modified there, and be
        # committed unencrypted, so they are marked as unchanged.
        filters = {key.split(".")[1] for key, _ in self._original if key.startswith("filter.")} - {"lfs"}
        if filtered := [name for kind in filters if _is_word(kind) for name in self._filtered_by(kind)]:
            git.run("update-index", "--assume-unchanged", "-z", "--stdin", input=nul_joined(filtered))
        uses_lfs = self._lfs_files or b"filter=lfs" in _read(self.root / ".gitattributes")
        result.seal(("core.attributesFile", f".git/{ATTRIBUTES}"), *(lfs.CONFIG if uses_lfs else ()))
        return result

    def _filtered_by(self, kind: str) -> list[str]:
        # Run from the top, since older versions of git match no attribute from inside a folder.
        found = self._copy.git(self.top, self.top).names("ls-files", "-z", "--", f":(attr:filter={kind})")
        paths = (self.top / name for name in found if is_plain(name))
        return [str(path.relative_to(self.root)) for path in paths if path.is_relative_to(self.root)]

    def _cut_out_folder(self) -> GitDirectory:
        """A repository of the folder alone. It has one commit, since history would show other folders."""
        settings = [(key, value) for key, value in self._copy.settings if key in FOLDER_KEYS]
        folder = GitDirectory(self._scratch / "folder", settings, self._copy.object_dirs)
        git, name = folder.git(self.root, self.root), self.root.relative_to(self.top)
        self._inherit_patterns(folder)
        if branch := self._git.ask("symbolic-ref", "--quiet", "HEAD"):
            git.run("symbolic-ref", "HEAD", branch)

        head = self._git.commit_id("HEAD")
        if head and (tree := self._git.ask("rev-parse", "--quiet", "--verify", f"{head}:{name}")):
            who = f"Outlast <outlast@localhost> {self._git.text('log', '-1', '--format=%ct', head)} +0000"
            commit = f"tree {tree}\nauthor {who}\ncommitter {who}\n\nThe folder {name} as of {head[:12]}\n"
            first = git.text("hash-object", "-t", "commit", "-w", "--stdin", input=os.fsencode(commit))
            git.run("-c", "core.logAllRefUpdates=false", "update-ref", "HEAD", first)
        folder.write(FOLDER_BASE, head or "")

        rows = self._git.names("ls-files", "-z", "--stage", "-t")
        git.run("update-index", "-z", "--index-info", input=nul_joined(row[2:] for row in rows))
        if sparse := [row.partition("\t")[2] for row in rows if row.startswith("S")]:
            git.run("update-index", "--skip-worktree", "-z", "--stdin", input=nul_joined(sparse))
        return folder

    def _inherit_patterns(self, folder: GitDirectory) -> None:
        """Give the folder the ignore rules and attributes that it had from above, weakest first."""
        names, own = self.root.relative_to(self.top).parts, self._copy.path
        above = [(names[depth:], self.top.joinpath(*names[:depth])) for depth in range(len(names))]
        ignores = [(names, own / "info/exclude"), *((rest, path / ".gitignore") for rest, path in above)]
        attributes = [
            (names, own / ATTRIBUTES),
            *((rest, path / ".gitattributes") for rest, path in above),
            (names, own / "info/attributes"),
        ]
        for target, rewrite, files in (
            ("info/exclude", patterns.ignores_for, ignores),
            (ATTRIBUTES, patterns.attributes_for, attributes),
        ):
            folder.write(target, "".join(rewrite(rest, os.fsdecode(_read(file))) for rest, file in files))


def _is_word(text: str) -> bool:
    return text.isascii() and text.replace("-", "").replace("_", "").isalnum()


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() and not file.is_symlink() else b""
