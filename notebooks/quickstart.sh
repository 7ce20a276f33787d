#!/usr/bin/env bash
# Executes the quickstart notebook in an environment of its own, with Colab's versions.
set -euo pipefail
source "$(dirname "$0")/../tests/environments/tools.sh"

wheel=$(build_wheel)
locked_environment quickstart "$wheel"
run_quickstart "$ENVS/quickstart" "$ROOT/build/quickstart"
echo "Open $ROOT/build/quickstart/quickstart.html"
