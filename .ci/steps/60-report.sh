# The HTML report in a real browser, light and dark.
source "$(dirname "$0")/../lib.sh"

apt_install chromium fonts-dejavu-core python3
debug_build
python3 tests/report/check_in_browser.py "$TARGET/debug/couloir" "$TARGET/report"
