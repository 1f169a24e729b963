#!/usr/bin/env bash
# Check this project on a GPU, in stages that need no network: bash scripts/gpu_check.sh [STAGE...] [flags]
# --help lists the stages, and --rehearse runs them on a CPU.
# It uses VENV if that is set. Otherwise it takes .venv or the python3 on the PATH, whichever first has the packages,
# and sets up .venv if neither has.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

has_packages() {
    command -v "$1" >/dev/null && "$1" - <<'PYTHON'
import importlib.util, sys
needed = "torch", "transformers", "accelerate", "peft", "deepspeed", "datasets", "av", "psutil", "pytest"
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
PYTHON
}

python=${VENV:-$ROOT/.venv}/bin/python
if ! has_packages "$python"; then
    if [[ -n ${VENV:-} ]]; then
        echo "error: VENV=$VENV has no Python with the packages that this check needs" >&2
        exit 1
    elif has_packages python3; then
        python=python3
    else
        bash "$ROOT/scripts/setup.sh" --dev
    fi
fi
exec "$python" "$ROOT/benchmarks/gpu_check.py" "$@"
