#!/usr/bin/env bash
# The tests on XLA, by default through its CPU compiler. Arguments go to pytest.
source "$(dirname "$0")/common.sh"
xla_environment
run_tests xla "$@"
