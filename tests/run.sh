#!/usr/bin/env bash
# Sets up environments under .envs/, installs the built wheel in them, and runs the jobs.
#
#   tests/run.sh                   every job but `quick` and `unlocked`
#   tests/run.sh quick             about 3 minutes, for daily work
#   tests/run.sh static install    the named jobs
#   tests/run.sh setup             only the set-up
set -euo pipefail
source "$(dirname "$0")/environments/tools.sh"
cd "$ROOT"

# The longest first, as a job that ends makes room for the next one.
JOBS=(
    colab-jax-slow newest-tensorflow colab-jax tensorflow-fitting pretrained newest-jax kaggle-jax
    download tpu-compiler install static
)

install_chromium() {
    command -v chromium >/dev/null && return
    local sudo=()
    [[ $EUID == 0 ]] || sudo=(sudo)
    if ! command -v apt-get >/dev/null; then
        echo "The browser tests need \`chromium\` on PATH. Install it, and run this again." >&2
        return 1
    fi
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq chromium fonts-dejavu-core fonts-liberation >/dev/null
}

set_up() {
    local name browser
    install_chromium &
    browser=$!
    WHEEL=$(build_wheel)
    for name in colab newest hub; do locked_environment $name "$WHEEL"; done
    wait "$browser"
}

# The tests' programs run for milliseconds, so optimising them would double the time of a job on JAX.
# The jobs `download` and `install` compile as users do.
QUICK_XLA="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
QUICK_XLA+=" --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"

# lane ENVIRONMENT BACKEND MARKERS [OPTIONS]. Not `python -m pytest`, which would test the checkout.
lane() {
    PATH="$ENVS/$1/bin:$PATH" KERAS_BACKEND=$2 XLA_FLAGS=$QUICK_XLA \
        PYTHONPATH=$ROOT/tests/environments/site \
        pytest -m "$3" -q -ra --durations=10 -p no:cacheprovider "${@:4}"
}

job_colab-jax() { lane colab jax "not slow"; }
job_colab-jax-slow() { lane colab jax slow; }
job_newest-tensorflow() { lane newest tensorflow "not once" --ignore tests/fitting; }
job_tensorflow-fitting() { lane newest tensorflow "not once" tests/fitting; }

# What only JAX has, and the comparisons with plain Keras. The rest meets JAX in the Colab jobs, and
# the newest Keras in the TensorFlow jobs.
job_newest-jax() {
    lane newest jax "not once and not slow" \
        -k "jax or backends or upstream or test_numbers or test_models"
}

job_kaggle-jax() {
    locked_environment kaggle "$WHEEL"
    QUICK_XLA+=" --xla_cpu_use_fusion_emitters=false"  # Its name in that release.
    TEST_DEVICES=8 lane kaggle jax "jax and not once and not slow"
}

# Only this environment has grain, and tf.data beside JAX.
job_pretrained() {
    lane hub jax "not download" tests/pretrained tests/fitting/test_streams.py \
        tests/scanning/test_on_streams.py
}

# The only tests that leave the machine. They skip themselves where the download is refused.
job_download() {
    local output
    output=$(QUICK_XLA= lane hub jax download tests/pretrained) || { echo "$output"; return 1; }
    echo "$output"
    if grep -q '^SKIPPED' <<<"$output"; then unavailable "$(grep -m 1 '^SKIPPED' <<<"$output")"; fi
}

job_tpu-compiler() {
    tests/environments/with-libtpu.sh \
        "$ENVS/colab/bin/pytest" tests/tpu_compiler -q -ra --durations=10 -p no:cacheprovider
}

job_static() {
    local failed=0
    PATH="$ENVS/newest/bin:$PATH"
    ruff check || failed=1
    ruff format --check || failed=1
    mypy || failed=1
    lint-imports || failed=1
    return $failed
}

# What a Colab user does: install from a git URL over Colab's versions, and run the quickstart.
job_install() {
    outside=$(mktemp -d)
    trap 'rm -rf "$outside"' EXIT
    copy_sources "$outside/repository"
    git -C "$outside/repository" init --quiet
    git -C "$outside/repository" add --all
    git -C "$outside/repository" -c user.name=test -c user.email=test@example.invalid \
        -c commit.gpgsign=false commit --quiet --message "The working tree"

    # The lock has Colab's versions, so this fails if the package would upgrade one of them.
    new_environment "$outside/env"
    "$UV" pip install --quiet --python "$outside/env" --constraints "$LOCKS/quickstart.txt" \
        "git+file://$outside/repository" ipykernel nbconvert
    XDG_CACHE_HOME=$outside/cache run_quickstart "$outside/env" "$outside/run"
}

# For daily work: the linters, and the parts that decide a scan's results.
QUICK_TESTS=(tests/test_*.py tests/{data,storage,search,magics} tests/scanning/test_*.py)
job_quick() {
    job_static &
    lane colab jax "not slow" "${QUICK_TESTS[@]}"
    wait $!
}

# What a new user gets today: the packages that the manual names, at the index's newest versions.
job_unlocked() {
    new_environment "$ENVS/unlocked"
    sed -n 's/^%pip install \(git+[^ ]* \)\?//p' README.md docs/fine-tuning.md |
        xargs "$UV" pip install --quiet --python "$ENVS/unlocked" --upgrade \
            "${WHEEL}[optuna,ray,tensorflow]" --requirements tests/environments/requirements.txt
    lane unlocked jax "slow or download" tests/notebooks tests/pretrained/test_frozen_bases.py
    lane unlocked tensorflow "not slow and not once" "${QUICK_TESTS[@]}"
}

# The first two jobs often wait for kernels, browsers and Ray. The others fill those gaps.
give_way() {
    [[ $1 == newest-tensorflow || $1 == colab-jax-slow ]] || renice -n 5 -p $BASHPID >/dev/null || true
}

# Each job's output is shown whole, when it ends.
run_job() {
    local log=$ENVS/logs/$1.log start=$SECONDS status=0
    (give_way "$1"; "job_$1") >"$log" 2>&1 &
    wait $! || status=$?
    printf '%-18s %4d s  %s\n' "$1" $((SECONDS - start)) "$(verdict $status "$log" "$ARE_NAMED")" \
        >"$ENVS/logs/$1.verdict"
    printf '\n=== %s\n%s\n' "$1" "$(<"$log")"
}

ARE_NAMED=$(($# > 0))
if [[ $* == setup ]]; then
    JOBS=()
elif (($#)); then
    for job; do
        declare -F "job_$job" >/dev/null ||
            { echo "No job \`$job\`. Choose from: ${JOBS[*]} quick unlocked"; exit 2; }
    done
    JOBS=("$@")
fi

set_up
echo "Set up in $SECONDS s."
((${#JOBS[@]})) || exit 0

rm -rf "$ENVS/logs"
mkdir -p "$ENVS/logs"
cores=$(getconf _NPROCESSORS_ONLN)
command -v nproc >/dev/null && cores=$(nproc)
for job in "${JOBS[@]}"; do
    while (($(jobs -rp | wc -l) > cores)); do sleep 1; done
    run_job "$job" &
done
wait

echo
cat "$ENVS"/logs/*.verdict
[[ $(cat "$ENVS"/logs/*.verdict | grep -cE ' s  (passed$|SKIPPED: )') == "${#JOBS[@]}" ]]
