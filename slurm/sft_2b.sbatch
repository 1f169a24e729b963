#!/usr/bin/env bash
# sbatch [--nodes N] [--partition P] slurm/sft_2b.sbatch [flags of sft.py]
# Train Qwen3-VL-2B by SFT.
# Settings come from the environment: see scripts/train_sft.sh.
# A checkpoint is up to 35 GB. The warning comes 5 minutes before the limit: enough for a step and a save at 200 MB/s.
#SBATCH --job-name=sft_2b
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=24
#SBATCH --mem=128G
#SBATCH --time=08:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out
set -euo pipefail

# SLURM runs a copy of this file from its spool folder, so the checkout must be looked for. An array has a line a task.
submitted=$(scontrol show job "${SLURM_JOB_ID:-0}" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/slurm/[^/]*\.sbatch.*|\1|p' | sed -n 1p) || true
for root in "${PROJECT_DIR:-}" "$(dirname "${BASH_SOURCE[0]}")/.." "$submitted" "${SLURM_SUBMIT_DIR:-.}"{,/..}; do
    if [[ -f $root/scripts/train_sft.sh ]]; then
        exec bash "$root/scripts/train_sft.sh" "$@"
    fi
done
echo "error: cannot find the checkout; submit from it, or set PROJECT_DIR" >&2
exit 1
