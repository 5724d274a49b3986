# Shared by the steps in .ci/steps: installs what a bare machine lacks.
# shellcheck shell=bash
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Tools outlive a checkout, so that a second run does not fetch them again.
TOOLS=${COULOIR_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/couloir-ci}
mkdir -p "$TOOLS"
cd "$ROOT"

# Each build is made once and hardly debugged, and these take a third off it.
export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false CARGO_PROFILE_DEV_LTO=off
TARGET=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# Builds the program and the examples into $TARGET/debug. Building one package would change the features of its
# dependencies, and so build them all again after the tests.
debug_build() {
    cargo test --workspace --locked --quiet --no-run
}

# apt_install PACKAGE...: installs those that are missing. Steps run side by side, so installing takes a lock.
apt_install() (
    exec 9>"$TOOLS/apt.lock" && flock 9
    local missing=() package sudo=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -eq 0 ] && return
    [ "$(id -u)" -eq 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y -qq \
        --no-install-recommends "${missing[@]}" >/dev/null
)

# conda_env NAME SPEC...: makes $TOOLS/NAME from conda-forge, once.
conda_env() (
    exec 9>"$TOOLS/conda.lock" && flock 9
    local dir=$TOOLS/$1
    shift
    [ "$(cat "$dir/.specs" 2>/dev/null)" = "$*" ] && return
    rm -rf "$dir"
    micromamba create -q -y -p "$dir" -c conda-forge "$@" >/dev/null
    echo "$*" >"$dir/.specs"
)

# cargo_build_std CRATES COMMAND ARG...: runs cargo with the standard library built from source.
cargo_build_std() {
    local crates=$1 command=$2 library
    shift 2
    library=$(rustc --print sysroot)/lib/rustlib/src/rust/library
    if [ ! -d "$library" ]; then
        conda_env rust-src --no-deps "rust-src=$(rustc --version | cut -d' ' -f2)"
        library=$TOOLS/rust-src/lib/rustlib/src/rust/library
    fi
    RUSTC_BOOTSTRAP=1 __CARGO_TESTS_ONLY_SRC_ROOT=$library cargo "$command" "-Zbuild-std=$crates" "$@"
}

# cargo_for TARGET CRATES COMMAND ARG...: runs cargo for another target, with rustup's copy of it if there is one.
cargo_for() {
    local target=$1 crates=$2 command=$3
    shift 3
    if [ -d "$(rustc --print sysroot)/lib/rustlib/$target" ]; then
        cargo "$command" --target "$target" "$@"
    else
        cargo_build_std "$crates" "$command" --target "$target" "$@"
    fi
}

# cargo_tool NAME VERSION: builds a tool from crates.io, once, and puts it on the path.
cargo_tool() {
    local root=$TOOLS/$1-$2
    [ -x "$root/bin/$1" ] ||
        (cd "$TOOLS" && env -u CARGO_TARGET_DIR cargo install --quiet "$1" --version "$2" --locked --debug --root "$root")
    PATH=$root/bin:$PATH
}

# torch_env RELEASE: makes $TOOLS/torch-RELEASE, with that PyTorch and the tools for Python.
torch_env() {
    conda_env "torch-$1" python=3.11 "pytorch-cpu=$1" 'torchvision=*=cpu*' pip pytest hypothesis ruff mypy psutil pyyaml
}

# Puts Go's pprof on the path. Later releases of Go have only its source.
pprof_tool() {
    conda_env go go-nocgo=1.24
    mkdir -p "$TOOLS/go/only-pprof"
    ln -sf "$TOOLS"/go/go/pkg/tool/*/pprof "$TOOLS/go/only-pprof/"
    PATH=$TOOLS/go/only-pprof:$PATH
}
