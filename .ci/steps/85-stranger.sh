# What a stranger does, outside the checkout, from `cargo package` output and from a git URL: installs the program
# and replays a trace, then depends on each crate and runs the README's snippets.
source "$(dirname "$0")/../lib.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=$TARGET/stranger CARGO_PROFILE_DEV_OPT_LEVEL=0
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

# snippet N: the README's Nth block of Rust.
snippet() {
    awk -v wanted="$1" '/^```/ { inside = $0 == "```rust" && ++seen == wanted; next } inside' "$ROOT/README.md" | grep .
}

# try_out NAME SOURCE INSTALL_ARG...: SOURCE is how a manifest names the crates.
try_out() {
    echo "--- from $1"
    local source=$2 home=$work/$1
    shift 2
    mkdir -p "$home"/{program/src/bin,firmware/src}
    cd "$home"
    cargo install --quiet --debug --locked --root . "$@"
    bin/couloir replay - --verify --json <"$ROOT/benches/traces/mobilenet_edge.csv.gz" | grep '"verified": *true'

    manifest() { printf '[package]\nname = "%s"\nedition = "2024"\n[dependencies]\n%s = { %s }\n' "$1" "$2" "$source"; }
    manifest program couloir >program/Cargo.toml
    snippet 1 >program/src/bin/pool.rs
    snippet 2 >program/src/bin/heap.rs
    for program in pool heap; do cargo run --quiet --manifest-path program/Cargo.toml --bin $program; done

    manifest firmware couloir-core >firmware/Cargo.toml
    { echo '#![no_std] #![allow(dead_code)]' && snippet 3; } >firmware/src/lib.rs
    cargo_for thumbv7em-none-eabihf core check --quiet --manifest-path firmware/Cargo.toml
}

# A copy, so that changes not yet committed are tried too.
mkdir "$work/repository"
git ls-files -z --cached --others --exclude-standard | tar --ignore-failed-read --null -T - -c | tar -x -C "$work/repository"
cd "$work/repository"
git init --quiet
git add --all
git -c user.name=couloir -c user.email=couloir@localhost commit --quiet --message "The checkout"
# `cargo install --git` would take an earlier run's build of these for its own.
cargo clean --quiet -p couloir-core -p couloir -p couloir-cli
cargo package --quiet --locked --no-verify -p couloir-core -p couloir -p couloir-cli

try_out git "git = \"file://$work/repository\"" --git "file://$work/repository" couloir-cli

# The unpacked crates stand in for the registry.
mkdir -p "$work/package/.cargo"
cd "$work/package"
echo '[patch.crates-io]' >.cargo/config.toml
for crate in couloir-core couloir couloir-cli; do
    tar -xzf "$CARGO_TARGET_DIR/package/$crate-$version.crate"
    test -s "$crate-$version/LICENSE-MIT" -a -s "$crate-$version/README.md"
    [ $crate = couloir-cli ] || echo "$crate.path = '$PWD/$crate-$version'" >>.cargo/config.toml
done
(cd "couloir-cli-$version" && cargo update --quiet couloir couloir-core)
try_out package "version = \"$version\"" --path "couloir-cli-$version"
