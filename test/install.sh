#!/bin/sh
# Installs from a wheel, an sdist and a git URL with pip's own build isolation, and runs each
# outside the checkout. Torch must stay as it was. Only what is committed takes part.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$checkout" source
"${PYTHON:-python3}" -m venv venv
PATH=$work/venv/bin:$PATH
pip install --quiet "${TORCH:-torch}" build
torch=$(pip freeze | grep '^torch==')
python -m build --sdist --outdir dist source >/dev/null
pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -rf source

cat >job.py <<'END'
import torch, torch.distributed as dist
dist.init_process_group("adasum")
import torch_adasum
tensor = torch.tensor([1.0, dist.get_rank()])
dist.all_reduce(tensor, op=torch_adasum.ADASUM)
assert tensor.tolist() == [1.25, 0.75] and "site-packages" in torch_adasum.__file__
END
for package in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  pip install --quiet --no-cache-dir "$package"
  [ "$(pip freeze | grep '^torch==')" = "$torch" ]
  "$checkout/tools/on-loopback" torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 job.py
  pip uninstall --quiet --yes torch-adasum
  echo "ok: $package"
done
