"""The peers' packages. Each is installed once, into an environment of its own in the user's cache."""

import hashlib
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

from platformdirs import user_cache_path

REQUIREMENTS = {
    # The plugin fails with later releases of openai.
    "plugin": "temporalio-openai-agents==1.1.0 openai-agents==0.22.3 openai==3.59.0 temporalio==1.38.0",
    "dbos": "dbos==3.9.* openai==3.76.1",
    "langgraph": "langgraph==1.3.* langgraph-checkpoint-postgres psycopg[binary] openai==3.76.1",
}
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}


def python_of(peer: str) -> Path:
    version = hashlib.sha256(f"{sys.version} {REQUIREMENTS[peer]}".encode()).hexdigest()[:8]
    environment = user_cache_path("outlast") / "bench" / f"{peer}-{version}"
    python, installed = environment / "bin" / "python", environment / ".installed"
    if not installed.exists():
        print(f"Installing {REQUIREMENTS[peer]} into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
        subprocess.run([*pip, *REQUIREMENTS[peer].split()], check=True)
        installed.touch()
    return python


def versions(peer: str) -> dict[str, str]:
    """Of the packages that were asked for by name, less the model's SDK."""
    names = {re.split(r"[=\[]", requirement)[0] for requirement in REQUIREMENTS[peer].split()} - {"openai"}
    [packages] = python_of(peer).parents[1].glob("lib/*/site-packages")
    return {found.name: found.version for found in distributions(path=[str(packages)]) if found.name in names}
