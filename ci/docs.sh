#!/usr/bin/env bash
# Builds the manual into site/. A broken link or docstring fails it.
source "$(dirname "$0")/common.sh"
cpu_environment
mkdocs build --strict
