#!/usr/bin/env bash
# The tests on other people's models, with the newest torch. They download two pretrained models.
source "$(dirname "$0")/common.sh"
environment .venv-models "${PYTHON:-python3}" -e '.[dev,models]'
run_tests cpu tests/models "$@"
