#!/usr/bin/env bash
# The tests on a GPU. Other arguments go to pytest.
#   --installed  uses the current Python and installs nothing
#   --quick      the most important tests, in that order, and then benchmark rows: at most eight minutes on a real GPU
#   --simulated  uses tests/simulated_gpu, by default on torch 2.11, and leaves the benchmark out
source "$(dirname "$0")/common.sh"
installed=false quick=false simulated=false arguments=()
for argument in "$@"; do
    case $argument in
        --installed) installed=true ;;
        --quick) quick=true ;;
        --simulated) simulated=true ;;
        *) arguments+=("$argument") ;;
    esac
done
if $simulated; then
    $installed || environment .venv-simulated "${PYTHON:-python3}" torch==2.11.0 'nvidia-cuda-crt==13.0.*' -e '.[dev]'
    export PYTHONPATH=tests
    # The simulator has no sparse kernels, builds no binaries, and is not in a new process. Its cuDNN takes only
    # flattened weights. Triton's interpreter is too slow for thousands of trips, for large samples or for training.
    arguments+=(
        -p simulated_gpu
        --deselect=tests/test_layouts.py::test_a_sparse_gradient_stays_sparse_and_names_the_same_rows
        --deselect=tests/test_export.py::test_{aotinductor,runs_without_hopcompat,'state_outside_a_loop[lstm_and_gru]'}
        --deselect=tests/test_compile.py::test_long_loops_and_their_errors
        --deselect=tests/test_samplers.py::test_one_program_serves_every_batch_size_and_the_draws_export
        --deselect=tests/test_mnist.py::test_{tied_training_follows_the_python_loop,the_spiking_example_trains_compiled}
    )
else
    $installed || environment .venv-cuda "${PYTHON:-python3}" -e '.[dev]'
fi
# Compiling takes most of the time, and each worker has its own CUDA context.
cores=$(getconf _NPROCESSORS_ONLN)
JOBS=${JOBS:-$((cores < 16 ? cores : 16))}

if ! $quick; then
    # These put nothing on the GPU.
    ignored=(--ignore-glob='tests/test_cpp*' --ignore=tests/{test_{docs,onnx,structure},sweep/test_fake_cuda}.py)
    run_tests cuda --dist worksteal "${ignored[@]}" "${arguments[@]}"
    exit
fi

important=(
    tests/test_cases.py::test_state
    tests/roll/test_fields.py
    tests/cuda/test_{replay,while_replay}.py
    tests/test_mnist.py::test_{batch_loop_matches_the_python_loop,tied_net_matches_the_python_loop,the_example_runs}
    tests/test_{gradients,random,export_gradients}.py
    tests/cuda/test_{kernels,number_devices}.py
    tests/transforms/test_{lanes,crossed}.py
    tests/test_{compile,export,same_draws}.py
)
selection=("${important[@]}" -k "not test_cases.py or batch_norm_1d" --dist load --maxschedchunk 1)
if $simulated; then
    run_tests cuda "${selection[@]}" "${arguments[@]}"
    exit
fi
# An interrupted pytest still prints its summary.
started=$SECONDS status=0
LIMIT=270 run_tests cuda "${selection[@]}" "${arguments[@]}" || status=$?
timeout --kill-after 5 $((460 - SECONDS + started)) python -m benchmarks --devices cuda --jobs "$JOBS" --seconds 0.2 \
    --only $(python -c 'from benchmarks.plan import SIX_LOOPS; print(*SIX_LOOPS)') || status=$?
exit $status
