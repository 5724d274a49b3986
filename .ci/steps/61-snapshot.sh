# A pool's snapshot in PyTorch's own tools, its recording in `couloir replay`, and torch.profiler's trace there too.
source "$(dirname "$0")/../lib.sh"

conda_env torch python=3.11 pytorch-cpu 'torchvision=*=cpu*' pip pytest hypothesis ruff mypy
debug_build
"$TOOLS/torch/bin/python" tests/snapshot/check_with_pytorch.py "$TARGET/debug/examples/explain" "$TARGET/debug/couloir"
"$TOOLS/torch/bin/python" tests/snapshot/check_chrome_trace.py "$TARGET/debug/couloir"
