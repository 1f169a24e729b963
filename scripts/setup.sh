#!/usr/bin/env bash
# Make .venv from requirements.txt and install this package in it. --drive adds the driving demo's simulator, and
# --dev that and the test tools. --vllm adds vLLM, with the versions of torch and transformers that it needs.
# It does nothing when the requirements have not changed. PYTHON chooses the interpreter.
# WHEELS names a folder of wheels to install from, with no network; docs/running.md says how to fill it.
# TORCH_INDEX gets torch from another index: a URL, or the name of one of PyTorch's builds, such as cu126 or cpu.
# The default build needs NVIDIA's driver 580. Later runs without the variable keep the build that is installed.
set -euo pipefail
torch_index=${TORCH_INDEX:-}
if [[ $torch_index =~ ^(cpu|xpu|cu[0-9]+|rocm[0-9.]+)$ ]]; then
    torch_index=https://download.pytorch.org/whl/$torch_index
elif [[ -n $torch_index && $torch_index != *://* ]]; then
    echo "error: TORCH_INDEX must be a URL or a build such as cu126 or cpu, not $torch_index" >&2
    exit 1
fi
if [[ -n $torch_index && -n ${WHEELS:-} ]]; then
    echo "error: give TORCH_INDEX or WHEELS, not both: with WHEELS, torch is the build in that folder" >&2
    exit 1
fi
source_options=()
if [[ -n ${WHEELS:-} ]]; then
    if [[ ! -d $WHEELS ]]; then
        echo "error: WHEELS=$WHEELS is not a folder" >&2
        exit 1
    fi
    source_options=(--no-index --find-links "$(cd "$WHEELS" && pwd)")
fi
cd "$(dirname "${BASH_SOURCE[0]}")/.."

install() {
    local stamp=".venv/.installed-$1" wanted
    wanted="$PWD $(cat "$1" pyproject.toml | cksum)"
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    echo "Installing $1 into .venv" >&2
    .venv/bin/python -m pip install --quiet "${source_options[@]}" --requirement "$1" "${@:2}" >&2
    echo "$wanted" >"$stamp"
}

install_torch() {
    local stamp=.venv/.torch-index pins
    mapfile -t pins < <(grep -E '^torch(vision)?[<>=]' requirements.txt)
    [[ -f $stamp && $(<"$stamp") == "$torch_index ${pins[*]}" ]] && return
    echo "Installing torch from $torch_index into .venv" >&2
    rm -f "$stamp" .venv/.installed-* # torch's own dependencies come from that index too, and must be checked again
    # Forced, as pip would be content with any build of the right version.
    .venv/bin/python -m pip install --quiet --force-reinstall --index-url "$torch_index" "${pins[@]}" >&2
    echo "$torch_index ${pins[*]}" >"$stamp"
}

# On Hopper and later, vLLM would fetch and compile these at start-up, which a node without a network cannot.
install_kernels() {
    local stamp=.venv/.installed-kernels
    cmp -s requirements-vllm.txt "$stamp" && return
    echo "Installing FlashInfer's precompiled kernels into .venv" >&2
    if .venv/bin/vllm download-kernels >&2; then
        cp requirements-vllm.txt "$stamp"
    else
        echo "Warning: no precompiled kernels. An A100 needs none; for an H100, run this again with a network." >&2
    fi
}

if [[ $# -gt 1 || ! ${1:---dev} =~ ^--(dev|drive|vllm)$ ]]; then
    echo "usage: bash scripts/setup.sh [--dev | --drive | --vllm]" >&2
    exit 2
fi
if [[ ${1:-} == --vllm && -n $torch_index ]]; then
    echo "error: give TORCH_INDEX or --vllm, not both: vLLM's kernels need the default build of torch" >&2
    exit 1
fi
if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: Python 3.11 or newer is needed; name one with PYTHON=/path/to/python" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
if [[ -n $torch_index ]]; then
    install_torch
fi
if [[ ${1:-} == --vllm ]]; then
    install requirements-vllm.txt --requirement requirements.txt # together, so that torch is fetched once
fi
install requirements.txt --editable .
if [[ ${1:-} == --vllm && -z ${WHEELS:-} ]]; then
    install_kernels
fi
if [[ ${1:-} =~ ^--(dev|drive)$ ]]; then
    install requirements-drive.txt
fi
if [[ ${1:-} == --dev ]]; then
    install requirements-dev.txt
fi
