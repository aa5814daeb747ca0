#!/usr/bin/env bash
# Makes .venv with ucl-dist in it and, where its system libraries can be had, FFCV.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-python3}
libraries=(g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0)

"$python" -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "ucl-dist needs Python 3.11 or later: make PYTHON=python3.11 ...")'
[ -x .venv/bin/pip ] || "$python" -m venv .venv
echo "Installing ucl-dist and PyTorch into .venv. The first time takes a few minutes."
.venv/bin/python -m pip install --quiet -e .

has_libraries() { pkg-config --exists opencv4 libturbojpeg 2> /dev/null; }

if ! has_libraries && command -v apt-get > /dev/null; then
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$(id -u)" = 0 ] || as_root=(sudo --non-interactive "${as_root[@]}")
  echo "Installing FFCV's system libraries: ${libraries[*]}"
  { "${as_root[@]}" apt-get update -qq && "${as_root[@]}" apt-get install -y -qq --no-install-recommends "${libraries[@]}"; } > .venv/apt.log 2>&1 \
    || echo "That did not work: see .venv/apt.log."
fi

if has_libraries && .venv/bin/python -m pip install --quiet -e '.[ffcv]'; then
  .venv/bin/python -c 'import ffcv' && exit
  .venv/bin/python -m pip uninstall --quiet --yes ffcv
fi
cat <<MESSAGE
FFCV is not installed. Everything works without it, reading the datasets' own files. To add it:
  sudo apt-get install --no-install-recommends ${libraries[*]}
  .venv/bin/pip install -e '.[ffcv]'
Without root, see docs/cluster.md.
MESSAGE
