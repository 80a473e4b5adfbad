#!/usr/bin/env bash
# Check and time everything on a machine with a GPU:  bench/gpu_visit.sh check|time|sanitize
#
# It runs under PYTHON, or else .venv's interpreter, or else python3. --help lists the options.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
[[ -x $python ]] || python=python3
# The checkout is on the path, since a borrowed machine may have MLX and no install of this package.
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-$python}" -m bench.gpu_visit "$@"
