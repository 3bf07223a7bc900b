#!/bin/sh
# Builds and tests against the oldest torch, the newest and a CPU-only one, each in an environment
# of its own. Arguments, if any, replace those three requirements.
set -eu
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 'torch==2.11.*' 'torch' "${CPU_TORCH:-torch==2.13.0+cpu}"
for torch; do
  venv=.venv-$(printf %s "$torch" | tr -c 'a-z0-9.' _)
  [ -d "$venv" ] || "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --upgrade 'pip>=25.1'
  "$venv/bin/python" -m pip install --quiet --upgrade "$torch" --group test
  "$venv/bin/python" -m pip install --quiet --force-reinstall --no-deps .
  "$venv/bin/python" -m torch_adasum
  tools/on-loopback "$venv/bin/python" -m pytest -q --numprocesses 3 --dist loadgroup
done
