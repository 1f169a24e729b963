"""How evenly a mixture of experts spreads its tokens, and the loss that evens it out.

The loss is Switch Transformer's (Fedus et al., 2022), as transformers computes it. It is taken for each sequence
alone, where transformers pools a batch, so that the split into micro-batches and ranks cannot change the update.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Balance(NamedTuple):
    loss: Tensor  # [rows]; equal to the experts per token when the load is even
    imbalance: Tensor  # [rows]; the busiest expert's load over the mean load, averaged over the layers


def balance(router_logits: Sequence[Tensor], rows: Sequence[Tensor], experts_per_token: int) -> Balance:
    """From each layer's `[tokens, experts]` logits, and each row's indices in them. A shared token counts in each."""
    device, experts = router_logits[0].device, router_logits[0].shape[-1]
    indices = pad_sequence(list(rows), batch_first=True).to(device)
    counts = torch.tensor([len(row) for row in rows], device=device)[:, None]
    share = ((torch.arange(indices.shape[1], device=device) < counts) / counts)[..., None]  # 0 for padding
    loads, probabilities = [], []  # [rows, experts] for each layer
    for logits in router_logits:
        each = logits.softmax(-1, dtype=torch.float32)
        chosen = torch.zeros_like(each).scatter_(-1, each.topk(experts_per_token).indices, 1.0)
        loads.append((chosen[indices] * share).sum(1))
        probabilities.append((each[indices] * share).sum(1))
    load, probability = torch.stack(loads), torch.stack(probabilities)
    loss = experts * (load.mean(0) * probability.mean(0)).sum(-1)
    return Balance(loss, (load.amax(-1) / load.mean(-1)).mean(0))
