# Nothing that a release offered is lost or changed. Each is read from its commit, in tests/release/commits.
source "$(dirname "$0")/../lib.sh"

apt_install g++ python3 python3-venv
cargo_tool cargo-semver-checks 0.51.0
cargo_tool cargo-public-api 0.52.0
python=$TOOLS/release-venv/bin/python
[ -x "$python" ] || python3 -m venv "$TOOLS/release-venv"
"$python" -m pip install --quiet --disable-pip-version-check griffe==2.4.1 libclang==18.1.1
export CARGO_TARGET_DIR=$TARGET/releases CARGO_PROFILE_DEV_OPT_LEVEL=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

test -s tests/release/commits
for commit in $(<tests/release/commits); do
    echo "--- $commit"
    git cat-file -e "$commit" || git fetch --quiet --unshallow
    mkdir "$work/$commit"
    git archive "$commit" | tar -x -C "$work/$commit"
    # The release type is given, since a higher version number would excuse a break.
    cargo semver-checks --baseline-root "$work/$commit" --release-type minor --all-features -p couloir-core -p couloir
    "$python" tests/release/check.py "$work/$commit" .
done
