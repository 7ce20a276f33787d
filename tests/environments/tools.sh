# Sourced by the scripts that set up environments. Sets ROOT, ENVS, LOCKS, UV and PYTHON.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
ENVS=$ROOT/.envs
LOCKS=$ROOT/tests/environments/locks
TOOLS=$LOCKS/tools.txt
UV=$ENVS/uv/bin/uv
export UV_BUILD_CONSTRAINT=$TOOLS
source "$ROOT/tests/environments/verdicts.sh"
# Without cached bytecode, each of many processes would compile Keras anew.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH VIRTUAL_ENV

install_uv() {
    [[ -x $UV ]] && return
    python3 -m venv "$ENVS/uv" && "$ENVS/uv/bin/pip" install --quiet --constraint "$TOOLS" uv
}

# Prints the path of a Python 3.13, which it installs if need be. conda-forge's comes first: it
# is an optimised build, and a quarter quicker than one that pyenv has compiled.
find_python() {
    local own=$ENVS/python/bin/python3.13 candidate
    if [[ ! -x $own ]] && command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$ENVS/python" -c conda-forge python=3.13 >&2
    fi
    for candidate in "$own" python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.13*/bin/python3.13; do
        "$candidate" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
    "$UV" python install --no-bin 3.13 >&2 && "$UV" python find --system 3.13
}

# new_environment FOLDER: an empty one, so that nothing of an earlier run is tested.
new_environment() {
    "$UV" venv --quiet --no-project --clear --python "$PYTHON" "$1"
}

# locked_environment NAME WHEEL: the wheel, and exactly the packages of that lock.
locked_environment() {
    new_environment "$ENVS/$1"
    "$UV" pip install --quiet --python "$ENVS/$1" --no-deps --requirements "$LOCKS/$1.txt" "$2"
    "$UV" pip check --quiet --python "$ENVS/$1" ||
        { echo "The lock \`$1\` is out of date. Run tests/environments/lock.sh." >&2; return 1; }
}

# copy_sources FOLDER: a build in the checkout would pack whatever an earlier one left in build/.
copy_sources() {
    mkdir -p "$1"
    cp -R "$ROOT"/{.gitignore,LICENSE,README.md,pyproject.toml,setup.cfg,tpu_magic} "$1"
}

# Prints the path of a newly built wheel.
build_wheel() {
    rm -rf "$ENVS/wheel"
    copy_sources "$ENVS/wheel/source" &&
        "$UV" build --quiet --python "$PYTHON" --out-dir "$ENVS/wheel" "$ENVS/wheel/source" &&
        ls "$ENVS"/wheel/*.whl
}

# run_quickstart ENVIRONMENT FOLDER: leaves the executed notebook in FOLDER, as a web page.
run_quickstart() {
    mkdir -p "$2"
    cp "$ROOT/notebooks/quickstart.ipynb" "$2"
    (cd "$2" && PATH="$1/bin:$PATH" "$1/bin/jupyter-nbconvert" --execute --to html quickstart.ipynb)
}

install_uv
PYTHON=$(find_python)
