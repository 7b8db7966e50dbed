#!/usr/bin/env bash
# The tests on the CPU. Arguments go to pytest.
source "$(dirname "$0")/common.sh"
cpu_environment
run_tests cpu "$@"
