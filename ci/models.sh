#!/usr/bin/env bash
# The tests on other people's models, with the newest torch. They download two pretrained models.
# This torch is built for CUDA, so fake CUDA tensors get further in it than in the CPU job.
source "$(dirname "$0")/common.sh"
environment .venv-models "${PYTHON:-python3}" nvidia-cuda-crt -e '.[dev,models]'
run_tests cpu tests/models tests/roll tests/sweep/test_fake_cuda.py "$@"
# Only this torch can put a while loop into a CUDA graph.
[ $# -gt 0 ] || PYTHONPATH=tests run_tests cuda -p simulated_gpu tests/cuda/test_while_replay.py -k 'not segments'
