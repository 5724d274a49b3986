# Runs every example with no arguments.
source "$(dirname "$0")/../lib.sh"

for example in $(sed -n '/^\[\[example\]\]/{n;s/^name = "\(.*\)"/\1/p}' examples/Cargo.toml); do
    echo "--- $example"
    cargo run --locked --quiet -p couloir-examples --example "$example"
done
