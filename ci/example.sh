#!/usr/bin/env bash
# Sets everything up and runs the MNIST example: ci/example.sh [xla] [ARGUMENT...]
source "$(dirname "$0")/common.sh"
if [ "${1:-}" = xla ]; then
    xla_environment
    python -m examples.mnist --targets xla "${@:2}"
else
    cpu_environment
    python -m examples.mnist "$@"
fi
