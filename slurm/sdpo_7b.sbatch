#!/usr/bin/env bash
# sbatch [--nodes N] [--partition P] slurm/sdpo_7b.sbatch [flags of sdpo.py]
# Qwen3-VL has no 7B, so this trains its 8B; MODEL_PATH=Qwen/Qwen2.5-VL-7B-Instruct is a real one.
# Settings come from the environment: see scripts/train_sdpo.sh.
# A checkpoint is up to 150 GB. The warning comes 15 minutes before the limit: enough for a step and a save at 250 MB/s.
#SBATCH --job-name=sdpo_7b
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=48
#SBATCH --mem=480G
#SBATCH --time=08:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=%x-%j.out
set -euo pipefail

# SLURM runs a copy of this file from its spool folder, so the checkout must be looked for. An array has a line a task.
submitted=$(scontrol show job "${SLURM_JOB_ID:-0}" 2>/dev/null | sed -n 's|^ *Command=\(.*\)/slurm/[^/]*\.sbatch.*|\1|p' | sed -n 1p) || true
for root in "${PROJECT_DIR:-}" "$(dirname "${BASH_SOURCE[0]}")/.." "$submitted" "${SLURM_SUBMIT_DIR:-.}"{,/..}; do
    if [[ -f $root/scripts/train_sdpo_7b.sh ]]; then
        exec bash "$root/scripts/train_sdpo_7b.sh" "$@"
    fi
done
echo "error: cannot find the checkout; submit from it, or set PROJECT_DIR" >&2
exit 1
