#!/bin/sh
# Installs in each way that people do, outside the checkout, and trains with attach on 2 ranks.
# Torch must stay as it was. Only what is committed takes part. Arguments choose among the ways.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
[ $# -gt 0 ] || set -- pip hidden_torch uv_pip uv_project conda_python conda_torch mpich open_mpi
torch=${TORCH:-torch}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" source
url="git+file://$work/source@$(git -C source rev-parse HEAD)"
cp "$checkout/test/install_job.py" job.py
# So that ccache takes one temporary folder's files for another's.
mkdir tmp
export TMPDIR="$work/tmp" CCACHE_BASEDIR="$work/tmp" CCACHE_NOHASHDIR=1 OMP_NUM_THREADS=1

train() {
  "$checkout/tools/on-loopback" python -m torch.distributed.run --standalone \
    --local-addr 127.0.0.1 --nproc-per-node 2 job.py
}

# Runs an installer, and then the job.
try() {
  before=$(python -c 'import torch; print(torch.__version__)')
  "$@"
  [ "$(python -c 'import torch; print(torch.__version__)')" = "$before" ]
  train
  echo "ok: $*"
}

# Runs the command that the error gives, unless the build already fits.
cure() {
  if python -c 'import torch_adasum' 2>said; then
    train
  else
    grep -e --no-build-isolation said >cure.sh
    try sh cure.sh
  fi
}

# Makes the build one for another torch first.
try_the_cure() {
  sed -i 's/"torch": "/&0./' "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch_adasum/_build.json"
  python -c 'import torch_adasum' 2>/dev/null && exit 1
  cure
}

# Each way runs in a subshell, with an environment of this name first on its PATH.
use_venv() {
  [ -d venv ] || "${PYTHON:-python3}" -m venv venv
  PATH=$work/venv/bin:$PATH
  pip install --quiet "$torch" build uv
  pip uninstall --quiet --yes torch-adasum 2>/dev/null
}

use_conda() {
  rm -rf conda
  micromamba create --quiet --yes --prefix "$work/conda" --channel conda-forge pip "$@"
  PATH=$work/conda/bin:$PATH
}

with_pip() {
  use_venv
  python -m build --sdist --outdir dist source >/dev/null
  pip wheel --quiet --no-deps --wheel-dir dist "$url"
  for package in dist/*.whl dist/*.tar.gz "$url"; do
    pip uninstall --quiet --yes torch-adasum 2>/dev/null
    try pip install --quiet --no-cache-dir "$package"
  done
  try_the_cure
}

# Pip's build cannot see the torch that will run it.
with_hidden_torch() {
  export ADASUM_CUDA=0
  "${PYTHON:-python3}" -m venv --upgrade-deps empty
  PATH=$work/empty/bin:$PATH
  pip install --quiet "$torch" "$url"
  cure

  pip uninstall --quiet --yes torch-adasum
  if ! pip install --quiet --no-cache-dir --use-feature=venv-isolation "$url" 2>said; then
    sed -n "s|^ *pip: *\(.*\)SOURCE|\1 $url|p" said | head -1 >cure.sh
    try sh cure.sh
  fi
  cure

  pip uninstall --quiet --yes torch-adasum
  "${PYTHON:-python3}" -m venv other
  export PYTHONPATH="$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')"
  PATH=$work/other/bin:$PATH
  pip install --quiet "$url"  # from pip's cache of wheels, if the first line left one
  cure
}

with_uv_pip() {
  use_venv
  export VIRTUAL_ENV="$work/venv"
  uv pip install --quiet 'setuptools>=77' cmake ninja
  try uv pip install --quiet --no-cache --no-build-isolation "$url"
  try_the_cure
}

with_uv_project() {
  use_venv
  mkdir project
  cat >project/pyproject.toml <<END
[project]
name = "job"
version = "0"
requires-python = "==$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])').*"
dependencies = ["$torch", "torch-adasum @ $url"]

[tool.uv]
environments = ["sys_platform == 'linux' and platform_machine == '$(uname -m)'"]

[tool.uv.extra-build-dependencies]
torch-adasum = [{ requirement = "torch", match-runtime = true }]
END
  export UV_CACHE_DIR="$work/tmp/uv"
  uv lock --quiet --project project
  uv sync --quiet --locked --project project
  PATH=$work/project/.venv/bin:$PATH
  train
  echo "ok: uv sync --locked"
}

with_conda_python() {
  use_conda "python=$("${PYTHON:-python3}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
  pip install --quiet "$torch"
  try pip install --quiet --no-cache-dir "$url"
}

with_conda_torch() {
  use_conda 'pytorch-cpu>=2.11' numpy
  try pip install --quiet --no-cache-dir "$url"
}

# Under its own launcher it trains, and under the other's it must not train alone.
with_mpi() {
  use_venv
  [ -d mpich ] || micromamba create --quiet --yes --prefix "$work/mpich" --channel conda-forge mpich
  mpich="$work/mpich/bin/mpiexec -launcher fork -hosts 127.0.0.1"
  open_mpi="mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo"
  if [ "$1" = mpich ]; then
    export MPI_HOME="$work/mpich"
    set -- "$mpich" "$open_mpi"
  else
    set -- "$open_mpi" "$mpich"
  fi
  pip install --quiet --no-cache-dir "$url"
  export ADASUM_TRANSPORT=mpi
  "$checkout/tools/on-loopback" $1 -n 2 python job.py mpi://
  if ! "$checkout/tools/on-loopback" $2 -n 2 python job.py mpi:// >said 2>&1; then
    grep -m1 -e 'each is alone' -e PMI said || { cat said; exit 1; }
  fi
  echo "ok: $1"
}

with_mpich() { with_mpi mpich; }
with_open_mpi() { with_mpi open_mpi; }

for way; do
  ("with_$way")
done
