"""What `import torch_memory_saver` gives under COULOIR_WITH=sglang."""

from couloir._memory_saver import TorchMemorySaver, configure_subprocess, torch_memory_saver

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]
