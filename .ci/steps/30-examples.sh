# The README's first command, the same on real memory, then every example that takes no arguments.
source "$(dirname "$0")/../lib.sh"

tests/sim/install.sh "$TARGET/sim"
COULOIR_ACL_LIB=$TARGET/sim/libascendcl.so \
    cargo run --release -- replay benches/traces/bert_serve.csv.gz --backend acl --verify
cargo run --release -- replay benches/traces/bert_serve.csv.gz --backend host --verify

debug_build
examples=$(sed -n '/^\[\[example\]\]/{n;s/^name = "\(.*\)"/\1/p}' examples/Cargo.toml | grep -vx explain)
for example in $examples; do
    echo "--- $example"
    "$TARGET/debug/examples/$example"
done
