#!/usr/bin/env bash
# A sample of the CPU tests that reaches each part of the library. Arguments go to pytest.
exec bash "$(dirname "$0")/cpu.sh" --one-in 8 -k 'not inductor' \
    tests/test_{cases,cpp,errors,gradients,ifs,layers,programs,state,stored,structure,tools,warm_calls}.py \
    tests/roll/test_{fields,semantics}.py tests/transforms/test_crossed.py "$@"
