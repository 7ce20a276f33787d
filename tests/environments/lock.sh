#!/usr/bin/env bash
# Renews locks/, which hold the version of every package that the tests install.
set -euo pipefail
source "$(dirname "$0")/tools.sh"
cd "$ROOT/tests/environments"

# lock NAME [OPTIONS]: the package's own requirements and more, each at its newest allowed version.
lock() {
    "$UV" pip compile --quiet --python "$PYTHON" --python-platform linux --upgrade --no-header \
        --no-annotate --no-emit-package tpu-magic --output-file "locks/$1.txt" "${@:2}" >/dev/null
}

printf '%s\n' uv setuptools | lock tools -
wheel=$(build_wheel)
with_tests() { printf '%s\n' "${wheel}[optuna,ray]" "$@" | cat - requirements.txt; }

# JupyterLab draws the controls of Colab's ipywidgets 7 only with the old front end.
with_tests "jupyterlab_widgets<2" | lock colab - --constraints colab-constraints.txt
with_tests | lock kaggle - --constraints kaggle-constraints.txt
with_tests keras-hub grain mlflow-skinny huggingface_hub safetensors tensorboard |
    lock hub - --constraints colab-constraints.txt
# The extra `tensorflow`, in its smaller build for CPUs.
with_tests tensorflow-cpu "numpy<2.6" import-linter mypy ruff types-cachetools | lock newest -
printf '%s\n' "$wheel" nbconvert | lock quickstart - colab-constraints.txt
