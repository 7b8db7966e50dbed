#!/usr/bin/env bash
# The tests on a GPU. With --installed it uses the current Python and installs nothing.
source "$(dirname "$0")/common.sh"
if [ "${1:-}" = --installed ]; then
    shift
else
    environment .venv-cuda "${PYTHON:-python3}" -e '.[dev]'
fi
run_tests cuda "$@"
