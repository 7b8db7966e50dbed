#!/usr/bin/env bash
# The tests on a GPU. Other arguments go to pytest.
#   --installed  uses the current Python and installs nothing
#   --quick      only CUDA's own tests, BatchNorm in each operator, MNIST, hopcompat.compile, export and gradients
source "$(dirname "$0")/common.sh"
installed=false quick=false arguments=()
for argument in "$@"; do
    case $argument in
        --installed) installed=true ;;
        --quick) quick=true ;;
        *) arguments+=("$argument") ;;
    esac
done
$installed || environment .venv-cuda "${PYTHON:-python3}" -e '.[dev]'
# Compiling takes most of the time, and each worker has its own CUDA context.
cores=$(getconf _NPROCESSORS_ONLN)
JOBS=${JOBS:-$((cores < 16 ? cores : 16))}
if $quick; then
    selection=(
        tests/test_{cuda,cases,mnist,compile,export,export_gradients,gradients}.py
        -k "not (test_cases.py or test_state_outside_a_loop) or batch_norm_1d"
    )
else
    # These put nothing on the GPU.
    selection=(--ignore-glob='tests/test_cpp*' --ignore=tests/{test_{docs,onnx,structure},sweep/test_fake_cuda}.py)
fi
run_tests cuda --dist worksteal "${selection[@]}" "${arguments[@]}"
