#!/usr/bin/env bash
# Runs a command in which JAX can compile for a TPU, on a machine that has none.
# Exits with 77 where libtpu cannot be installed.
#
#   tests/environments/with-libtpu.sh .envs/colab/bin/pytest tests/tpu_compiler
set -euo pipefail

# Colab's version. It stays outside the environments, where it would look like a TPU's software.
VERSION=0.0.50
FOLDER=${LIBTPU_FOLDER:-$(cd "$(dirname "$0")/../.." && pwd)/.envs/libtpu}
if [[ ! -d $FOLDER/libtpu-$VERSION.dist-info ]]; then
    (
        source "$(dirname "$0")/tools.sh"
        reason=$("$UV" pip install --quiet --python "$PYTHON" --target "$FOLDER" --no-deps \
            "libtpu==$VERSION" 2>&1) || unavailable "libtpu $VERSION cannot be installed: $reason"
    )
fi

# Without these, libtpu asks a cloud's metadata server what it is running on.
export JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-8
export TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0 ENABLE_RUNTIME_UPTIME_TELEMETRY=0
export TPU_LIBRARY_PATH=$FOLDER/libtpu/libtpu.so KERAS_BACKEND=jax
export JAX_ENABLE_COMPILATION_CACHE=false # Without a chip, a stored program cannot be read back.
exec "$@"
