"""Who may use the API, and the passes that stand in for a token in a browser."""

import hashlib
import hmac
import os
import re
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from outlast.core.errors import OutlastError
from outlast.web.roles import ROLES, Role

OWNER = "owner"
"""The name of the home's own token, which exists only where no tokens are named."""
TOKEN_FILE = "web-token"
MIN_LENGTH = 24
MIN_DISTINCT = 8

_TOKEN = re.compile(r"[A-Za-z0-9._~+/=-]+")
_PASS = re.compile(r"(\d{1,12})\.[0-9a-f]{64}", re.ASCII)
_FIX = "make one with `openssl rand -hex 24`"


class AccessTokens:
    def __init__(self, by_name: dict[str, str], roles: dict[str, Role], own: str | None = None) -> None:
        self._by_name, self._roles = by_name, roles
        self.own = own
        """The home's own token, which is the only one that may be printed."""

    @classmethod
    def load(cls, home: Path, named: str = "") -> "AccessTokens":
        by_name, roles = _parse(named)
        if by_name:
            return cls(by_name, roles)
        own = _own_token(home / TOKEN_FILE)
        return cls({OWNER: own}, {OWNER: "all"}, own)

    def name_of(self, token: str) -> str | None:
        return _match(token, self._by_name)

    def role_of(self, name: str) -> Role:
        return self._roles[name]

    def issue(self, name: str, purpose: str, seconds: int) -> str:
        """A pass that is good for one purpose, until it expires or its token is withdrawn."""
        return _sign(self._by_name[name], purpose, int(time.time()) + seconds)

    def holder_of(self, given: str, purpose: str) -> str | None:
        parts = _PASS.fullmatch(given)
        if not parts or (expires := int(parts[1])) < time.time():
            return None
        return _match(given, {name: _sign(token, purpose, expires) for name, token in self._by_name.items()})


def _sign(token: str, purpose: str, expires: int) -> str:
    return f"{expires}.{hmac.digest(token.encode(), f'{expires} {purpose}'.encode(), 'sha256').hex()}"


def _match(given: str, expected: dict[str, str]) -> str | None:
    """The name whose secret is `given`. All hashes are compared, so that the time taken reveals nothing."""
    digest = hashlib.sha256(given.encode()).digest()
    names = [
        name
        for name, secret in expected.items()
        if hmac.compare_digest(digest, hashlib.sha256(secret.encode()).digest())
    ]
    return names[0] if names else None


def _is_strong(token: str) -> bool:
    return len(token) >= MIN_LENGTH and len(set(token)) >= MIN_DISTINCT and bool(_TOKEN.fullmatch(token))


def _parse(setting: str) -> tuple[dict[str, str], dict[str, Role]]:
    tokens: dict[str, str] = {}
    roles: dict[str, Role] = {}
    for place, entry in enumerate(filter(str.strip, setting.split(",")), 1):
        name, colon, rest = map(str.strip, entry.partition(":"))
        token, has_role, given = map(str.strip, rest.partition(":"))
        role = next((role for role in ROLES if role == given), None) if has_role else "all"
        # An error names the entry by its position, since any part of a malformed one may be the secret.
        if not colon or not 0 < len(name) <= 200 or not name.isprintable():
            problem = "is not of the form name:token or name:token:role"
        elif role is None:
            problem = f"has an unknown role; give one of {', '.join(ROLES)}"
        elif not _is_strong(token):
            problem = f"needs a token of {MIN_LENGTH} or more random letters and digits; {_FIX}"
        elif name in tokens or token in tokens.values():
            problem = "repeats an earlier name or token; give each person their own"
        else:
            tokens[name], roles[name] = token, role
            continue
        raise OutlastError("bad_setting", f"OUTLAST_TOKENS: entry {place} {problem}")
    return tokens, roles


def _own_token(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # The file is written whole and then linked, so that two servers that start at once get one token.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        if path.stat().st_mode & 0o077:
            path.chmod(0o600)
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise OutlastError("bad_home", f"{path}: {error.strerror}; check OUTLAST_HOME") from None
    if not _is_strong(token):
        raise OutlastError("bad_home", f"{path} holds no usable token; delete it, and a new one is made")
    return token
