# The HTML report in a real browser, light and dark.
source "$(dirname "$0")/../lib.sh"

apt_install chromium fonts-dejavu-core python3
cargo build -p couloir-cli --bin couloir
target=${CARGO_TARGET_DIR:-target}
python3 tests/report/check_in_browser.py "$target/debug/couloir" "$target/report"
