"""An unmodified PyTorch model on couloir, with the same results as on the default allocator."""

import torch
import torchvision

import couloir.torch

model = torchvision.models.mobilenet_v3_large().eval()
batches = [torch.randn(batch, 3, side, side) for batch, side in [(2, 224), (4, 320), (3, 256)]]

with torch.inference_mode():
    expected = [model(images) for images in batches]
    couloir.torch.install()
    results = [model(images) for images in batches]

assert all(map(torch.equal, results, expected))
stats = couloir.memory_stats()
print(f"{stats['allocation.all.allocated']} tensors came from couloir, with identical results")
print(
    f"peak: {stats['allocated_bytes.all.peak'] >> 20} MiB allocated, {stats['reserved_bytes.all.peak'] >> 20} held"
)
print(f"empty_cache() gave {couloir.empty_cache() >> 20} MiB back")
