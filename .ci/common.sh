# What the scripts of this folder share: the settings of a build, and the tools, which go to $SHAPEWISE_TOOLS.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
tools=${SHAPEWISE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/shapewise-ci}
export RUST_BACKTRACE=0
# Each thing is built once and never debugged, so neither would repay its time.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
# The workloads that a GPU's speed is stated for.
# shellcheck disable=SC2034
gpu_workloads=(
  llama1b_decode_{bf16,q8,q4,bf16_b16} llama1b_prompt_2048_{bf16,q4} tiny_lm_b16 gpt2_train_b16 {resnet18,mobilenet}_train_b128
  lstm_train_b32 nanochat_train_b8 llama1b_lora_2048 minilm_64x128 moe_train_e32 topk_8
)

step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }

fail() {
  echo "error: $1" >&2
  exit 1
}

install_packages() {
  dpkg --status "$@" >/dev/null 2>&1 && return
  local as_root
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# What a build with all features, and its tests, need.
install_libraries() {
  install_packages g++ libopenblas0-pthread openmpi-bin libopenmpi-dev libclang1-14 libclang-common-14-dev "$@"
}

install_python() {
  [ -x "$tools/python/bin/mypy" ] && return
  install_packages python3-venv
  python3 -m venv "$tools/python"
  "$tools/python/bin/pip" install --quiet ruff mypy
}

# The oldest Rust that we support, which also has the standard libraries of other systems.
install_oldest_rust() {
  [ -d "$tools/rust/lib/rustlib/x86_64-pc-windows-msvc" ] && return
  rm -rf "$tools/rust"
  micromamba create --yes --quiet --prefix "$tools/rust" --channel conda-forge rust=1.94.0 \
    rust-std-{aarch64-unknown-linux-gnu,aarch64-apple-darwin,x86_64-pc-windows-msvc}=1.94.0
}

# The names of the tests that `cargo test "$@"` has, in order. The arguments must hold a `--`.
list_tests() {
  cargo test --quiet "$@" --list | sed -n 's/: test$//p' | sort
}

# `cargo test OPTIONS -- FILTERS`, which fails if a filter matches no test, or only ignored ones that would not run.
test_only() {
  local options=() names filter
  while [ "$1" != -- ]; do
    options+=("$1")
    shift
  done
  shift
  case " $* " in
    *" --ignored "*) names=$(list_tests "${options[@]}" -- --ignored) ;;
    *" --include-ignored "*) names=$(list_tests "${options[@]}" --) ;;
    *) names=$(comm -23 <(list_tests "${options[@]}" --) <(list_tests "${options[@]}" -- --ignored)) ;;
  esac
  for filter; do
    [[ $filter == --* ]] || grep --quiet --fixed-strings -- "$filter" <<<"$names" || fail "no test matches \`$filter\`"
  done
  [ -n "$names" ] || fail "\`cargo test ${options[*]}\` has no such tests"
  cargo test "${options[@]}" -- "$@"
}
