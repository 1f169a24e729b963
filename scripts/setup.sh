#!/usr/bin/env bash
# Make .venv from requirements.txt and install this package in it. --drive adds the driving demo's simulator, and
# --dev that and the test tools.
# It does nothing when the requirements have not changed. PYTHON chooses the interpreter.
# WHEELS names a folder of wheels to install from, with no network; docs/clusters.md says how to fill it.
set -euo pipefail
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

if [[ $# -gt 1 || ! ${1:---dev} =~ ^--(dev|drive)$ ]]; then
    echo "usage: bash scripts/setup.sh [--dev | --drive]" >&2
    exit 2
fi
if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: Python 3.11 or newer is needed; name one with PYTHON=/path/to/python" >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
install requirements.txt --editable .
if [[ -n ${1:-} ]]; then
    install requirements-drive.txt
fi
if [[ ${1:-} == --dev ]]; then
    install requirements-dev.txt
fi
