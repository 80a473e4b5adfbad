#!/usr/bin/env bash
# Check and time everything on a machine with a GPU:  bench/gpu_visit.sh [--dry-run] [FOLDER]
#
# Run `make setup BACKEND=cuda13` first (cuda12 for that driver; plain `make setup` on a Mac), or
# name another interpreter in PYTHON. Each step leaves a log in FOLDER, and a step that fails does
# not stop the others. --dry-run needs no GPU: it lists the tests and times tiny inputs.
set -uo pipefail

pytest_flags=(-q)
target_flags=()
if [[ ${1:-} == --dry-run ]]; then
  pytest_flags+=(--collect-only)
  target_flags+=(--dry-run)
  shift
fi
root=$(cd "$(dirname "$0")/.." && pwd)
logs=${1:-$root/build/gpu-visit}
mkdir -p "$logs" && logs=$(cd "$logs" && pwd) && cd "$root" || exit 2
python=${PYTHON:-.venv/bin/python}

backend=$("$python" -c 'import mlx_commit; print(mlx_commit.active_backend())') || exit 2
if [[ $backend != metal && $backend != cuda && ${#target_flags[@]} == 0 ]]; then
  echo "The active backend is $backend, not a GPU. \`mlx-commit doctor\` says why." >&2
  exit 2
fi

summary=()
status=0
step() {
  local name=$1
  shift
  echo "== $name"
  if "$@" 2>&1 | tee "$logs/$name.log"; then
    summary+=("passed   $name")
  else
    summary+=("FAILED   $name")
    status=1
  fi
}

conformance=("$python" -m pytest tests/conformance "${pytest_flags[@]}")
ours="$backend and not metal-sim"

step doctor "$python" -m mlx_commit doctor
step conformance "${conformance[@]}" -k "$ours"
step past-2-to-the-31 env MLX_COMMIT_TEST_HUGE=1 "${conformance[@]}" -k "$ours and two_to_the_31"
# The odd expansion is for macOS's bash 3, which takes an empty array for an unset one.
step targets "$python" -m bench.gpu_targets ${target_flags[@]+"${target_flags[@]}"}

if [[ $backend == cuda ]]; then
  if sanitizer=$(PATH="$PATH:${CUDA_HOME:-/usr/local/cuda}/bin" command -v compute-sanitizer); then
    # Only this package's kernels are watched. MLX's cache of buffers would hide an overrun.
    sanitized=(env MLX_USE_CUDA_GRAPHS=0 "$sanitizer" --error-exitcode 1 --kernel-name kns=mlx_commit)
    uncached='import sys, mlx.core, pytest; mlx.core.set_cache_limit(0); sys.exit(pytest.main())'
    for tool in memcheck racecheck; do
      step "$tool" "${sanitized[@]}" --tool "$tool" "$python" -c "$uncached" \
        tests/conformance "${pytest_flags[@]}" -k "$ours and not test_sampling"
    done
  else
    summary+=("NOT RUN  memcheck and racecheck: compute-sanitizer is not installed")
    status=1
  fi
fi

printf '%s\n' "== summary ${target_flags[*]-}" "${summary[@]}" | tee "$logs/summary.log"
exit $status
