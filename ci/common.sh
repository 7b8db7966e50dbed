# Sourced by the scripts beside it. Each environment is a folder in the checkout, made on first use.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# uv compiles no bytecode, so each process that a test starts would otherwise compile torch again.
unset PYTHONDONTWRITEBYTECODE

# environment FOLDER PYTHON REQUIREMENT...
environment() {
    local folder=$1 python=$2
    shift 2
    [ -x "$folder/bin/python" ] || "$python" -m venv "$folder"
    source "$folder/bin/activate"
    local stamp="$* $(cksum < pyproject.toml)"
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$stamp" ]; then
        install "$@"
        echo "$stamp" > "$folder/installed"
    fi
}

# uv unpacks the large CUDA builds of torch several times faster than pip.
install() {
    python -m pip install --quiet 'uv>=0.13,<0.15'
    uv pip install --quiet --system-certs "$@"
}

cpu_environment() {
    install() { python -m pip install --quiet "$@"; }
    environment .venv "${PYTHON:-python3}" torch==2.13.0 -e '.[dev]'
}

xla_environment() {
    export PJRT_DEVICE=${PJRT_DEVICE:-CPU}
    environment .venv-xla "${PYTHON:-python3}" -e '.[dev,xla]'
}

# run_tests DEVICE [PYTEST ARGUMENT...]. It fails if the device is missing, or after LIMIT seconds.
run_tests() {
    HOPCOMPAT_DEVICE=$1 OMP_WAIT_POLICY=PASSIVE TORCHINDUCTOR_COMPILE_THREADS=1 \
        ${LIMIT:+timeout --signal INT --kill-after 10 "$LIMIT"} python -m pytest -q -n "${JOBS:-2}" -p no:benchmark "${@:2}"
}
