"""The command that builds this package anew, for the torch that this Python has."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

_UV_PROJECT = (
    "\nIn a uv project, add this to its pyproject.toml instead, and run uv sync:\n"
    "    [tool.uv.extra-build-dependencies]\n"
    '    torch-adasum = [{ requirement = "torch", match-runtime = true }]'
)


def advice() -> str:
    """Without isolation or a cache, either of which could bring another torch's build again."""
    found = list(metadata.distributions(name="torch-adasum"))
    # A checkout's egg-info may come first, which does not say who installed it.
    installer, origin = (
        next(filter(None, (each.read_text(name) for each in found)), "")
        for name in ("INSTALLER", "direct_url.json")
    )
    by_uv = installer.strip() == "uv"
    if by_uv:
        install = ["uv", "pip", "install", "--python", sys.executable]
        anew = ["--reinstall-package", "torch-adasum", "--no-cache"]
    else:
        install = [sys.executable, "-m", "pip", "install"]
        anew = ["--force-reinstall", "--no-cache-dir"]
    source = _source(origin)
    tools = shlex.join([*install, "setuptools>=77", "cmake", "ninja"])
    build = shlex.join([*install, *anew, "--no-deps", "--no-build-isolation", *(source or ["."])])
    where = "" if source else " in its source folder"
    return f"rebuild it{where} with:\n    {tools} && {build}{_UV_PROJECT if by_uv else ''}"


def _source(origin: str) -> list[str]:
    """Empty if it came as a wheel, or its files are gone."""
    facts = json.loads(origin or '{"url": ""}')
    url = facts["url"]
    if vcs := facts.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    parts = urlsplit(url)
    if not url or parts.path.endswith(".whl"):
        return []
    if parts.scheme != "file":
        return [url]
    path = unquote(parts.path)
    editable = ["--editable"] if facts.get("dir_info", {}).get("editable") else []
    return [*editable, path] if Path(path).exists() else []
