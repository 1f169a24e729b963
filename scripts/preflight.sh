#!/usr/bin/env bash
# Check the machines before a long job, on the ranks that the job would have:
#   sbatch --nodes 2 --gres gpu:8 --cpus-per-task 8 --mem 64G --time 10 --wrap 'bash scripts/preflight.sh --min_free_gb 450'
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
exec bash "$ROOT/scripts/launch.sh" preflight --output_dir="${OUTPUT_DIR:-$ROOT/output}" "$@"
