#!/usr/bin/env bash
# Set up, then lint and test.
#   --quick  leave out the tests that take seconds, such as those that start processes
#   --all    add the exhaustive combinations
# Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
bash scripts/setup.sh --dev
export PATH="$PWD/.venv/bin:$PATH"

selection="not exhaustive"
case ${1:-} in
--quick) selection="not exhaustive and not slow" && shift ;;
--all) selection="" && shift ;;
esac

ruff check .
ruff format --check .
mypy
shellcheck --external-sources .ci/run scripts/*.sh slurm/*.sbatch
exec pytest -m "$selection" --numprocesses 2 --dist worksteal "$@"
