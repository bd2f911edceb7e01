"""Git LFS in a sandbox, which may have neither `git-lfs` nor a way to its server."""

from pathlib import Path

from outlast.manifests.git.config import Config

POINTER_START = "version https://git-lfs.github.com/spec/v1"
MAX_POINTER_BYTES = 1024

# Both filters keep content where git-lfs does, and pass on unchanged whatever they cannot convert.
_READ = 's="$(git rev-parse --git-common-dir)/lfs"; mkdir -p "$s/tmp"; f="$s/tmp/$$"; cat > "$f" || exit; '
_IS_POINTER = f'[ "$(head -c {len(POINTER_START)} "$f" | tr -d "\\000")" = "{POINTER_START}" ]'
_LOCATE = 'd="$s/objects/$(echo $id | cut -c1-2)/$(echo $id | cut -c3-4)"; '
_CLEAN = (
    f'{_READ}if [ ! -s "$f" ] || {_IS_POINTER}; then cat "$f"; rm "$f"; exit; fi; '
    f'id=$(sha256sum < "$f" | cut -c1-64); {_LOCATE}'
    f'printf "{POINTER_START}\\noid sha256:%%s\\nsize %%s\\n" $id $(wc -c < "$f"); '
    'mkdir -p "$d" && mv -f "$f" "$d/$id"'
)
_SMUDGE = (
    f'{_READ}if {_IS_POINTER}; then id=$(sed -n "s/^oid sha256://p" "$f"); {_LOCATE}'
    'if [ -f "$d/$id" ]; then rm "$f"; exec cat "$d/$id"; fi; '
    "echo %f is only a Git LFS pointer: its content is not in this sandbox. >&2; fi; "
    'cat "$f"; rm "$f"'
)

CONFIG: Config = [
    ("filter.lfs.clean", _CLEAN),
    ("filter.lfs.smudge", _SMUDGE),
    ("filter.lfs.required", "true"),
    # An image that has git-lfs uses it in place of these.
    ("lfs.skipdownloaderrors", "true"),
]


def is_pointer(file: Path) -> bool:
    if file.is_symlink() or not file.is_file() or file.stat().st_size > MAX_POINTER_BYTES:
        return False
    return file.read_bytes().startswith(POINTER_START.encode())
