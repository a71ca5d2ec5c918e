import numpy as np
import torch

from truetune.engine.samples import projections


def test_no_rank_one_gradient_is_lost_in_its_projection():
    torch.manual_seed(0)
    gradients = {str(n): torch.randn(64, 1) * torch.randn(1, 16) for n in range(2000)}
    kept = [
        np.linalg.norm(p) / gradients[n].norm().item() for n, p in projections(gradients).items()
    ]
    assert min(kept) > 0.15 * np.median(kept)
