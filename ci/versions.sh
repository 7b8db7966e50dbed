#!/usr/bin/env bash
# The tests on one Python and one torch: ci/versions.sh 3.10 2.9.0. The torch may be 'newest' or 'nightly'.
source "$(dirname "$0")/common.sh"
python=$1 torch=$2
case $torch in
    newest) requirement=(torch) ;;
    nightly) requirement=(--prerelease allow --index "${TORCH_NIGHTLY_INDEX:?set it to the nightly index of PyTorch}" torch) ;;
    *) requirement=("torch==$torch") ;;
esac
environment ".venv-$python-$torch" "${PYTHON:-python$python}" "${requirement[@]}" -e '.[dev]'
run_tests cpu "${@:3}"
