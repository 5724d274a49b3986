# The profile of the malloc and of HostHeap, read by Go's pprof. The plug-ins' is in the step for Python.
source "$(dirname "$0")/../lib.sh"

apt_install gcc
pprof_tool
# This interpreter has its symbols, and is also the real program that runs into its limit.
conda_env python-3.12 python=3.12 numpy pytest
cargo build --release --locked -p couloir-malloc
debug_build

TARGET=$TARGET "$TOOLS/python-3.12/bin/python" -B -m pytest -q -s -p no:cacheprovider tests/profile
