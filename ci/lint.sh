#!/usr/bin/env bash
# ruff on all code, and mypy on the source.
source "$(dirname "$0")/common.sh"
cpu_environment
ruff check .
ruff format --check .
mypy
