#!/usr/bin/env bash
# The tests on XLA, by default through its CPU compiler. Each case compiles, so half of them run.
# Arguments go to pytest.
source "$(dirname "$0")/common.sh"
xla_environment
run_tests xla --one-in 2 "$@"
