#!/usr/bin/env bash
# Installs the last commit as a stranger would. Runs the README's first example and the demo there.
#
#   tests/install.sh OLDEST_PYTHON NEWEST_PYTHON
#
# The first is 3.11 and gets the oldest supported JAX, the second the newest. It builds the kernels
# three times, once in a mount namespace that hides every nvcc. It needs Linux, g++ and unshare.
set -euo pipefail
[ $# -eq 2 ] || { sed -n '2,7s/^# \?//p' "$0"; exit 2; }
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repository" source
cp source/examples/digits.py .
awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' source/README.md >readme.py
echo 'assert abs(value - jax.numpy.log(1000)) < 1e-4 and gradient.shape == kernel.shape' >>readme.py
unset JAX_OPS_CUDA JAX_OPS_OPS CUDAARCHS

declare -A python=([oldest]=$1 [newest]=$2) jax=([oldest]='jax==0.10.2' [newest]=jax)
install=(env/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --no-compile)

without_nvcc() {
  env -u CUDACXX -u CUDA_HOME -u CUDA_PATH unshare --map-root-user --mount bash -ec '
    for nvcc in $(type -ap nvcc) /usr/local/cuda*/bin/nvcc; do
      [ ! -f "$nvcc" ] || mount --bind /dev/null "$nvcc"
    done
    exec "$@"' - "$@"
}

# check AGE ARCHITECTURES TARGET [PREFIX...] installs TARGET, with PREFIX before the command.
# ARCHITECTURES is a pattern for the row of that name in the package's report.
check() {
  local age=$1 architectures=$2 target=$3 start=$SECONDS report accuracy
  echo "== $target, $age Python and JAX ${*:4}"
  rm -rf env
  "${python[$age]}" -m venv env
  "${@:4}" "${install[@]}" "jax_ops[examples] @ $target" "${jax[$age]}"
  echo "Installed in $((SECONDS - start)) s"

  env/bin/python - <<'PYTHON'
from importlib import metadata

import jax_ops

names = {file.name for file in metadata.files("jax_ops")}
assert {"py.typed", "LICENSE"} <= names, names
assert metadata.version("jax_ops") == jax_ops.__version__
PYTHON
  report=$(env/bin/python -m jax_ops)
  echo "$report"
  grep -Eq "^architectures +$architectures" <<<"$report"
  env/bin/python readme.py
  accuracy=$(env/bin/python digits.py | sed -n 's/^Test accuracy: \([0-9.]*\)%.*/\1/p')
  echo "Accuracy $accuracy%"
  [ "${accuracy%.*}" -ge 96 ]
}

git=git+file://localhost$repository  # Older pips need the host.
check newest 'none: .*JAX_OPS_CUDA was OFF' "$git" env JAX_OPS_CUDA=OFF
check oldest '[0-9].* \(CUDA 13' "$git" without_nvcc

make -C source wheel PYTHON="${python[oldest]}" WHEEL_PYTHONS="${python[oldest]} ${python[newest]}"
portable='75-real 80-real 90-real 100-real 120 '
check oldest "$portable" "file://$(echo "$work"/source/dist/*-cp311-manylinux*.whl)"
check newest "$portable" "file://$(echo "$work"/source/dist/*-abi3-manylinux*.whl)"

source/.venv/bin/pip install --quiet --disable-pip-version-check build
source/.venv/bin/python -m build --sdist --outdir . source
check newest '80-real ' "file://$(echo "$work"/*.tar.gz)" env CUDAARCHS=80-real
