"""Time and peak memory of the output layer, the JSD and their gradients, at Qwen's vocabulary size.

Each way runs in a process of its own, in turn. Memory is the peak above the inputs and the weight's gradient.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch
from race.meter import now, peak_bytes

from open_r1_video.losses.chunked import chunked_loss
from open_r1_video.losses.terms import DivergenceTerm, Scores
from open_r1_video.models.loading import default_device
from open_r1_video.settings.distillation import METHODS, Objective

VOCAB = 151_936


def measure(way: str, positions: int, width: int) -> tuple[float, int]:
    device = default_device()
    like = {"device": device, "dtype": torch.float32 if device.type == "cpu" else torch.bfloat16}
    torch.manual_seed(0)
    weight = torch.empty(VOCAB, width, **like).normal_(std=2 / width**0.5).requires_grad_()
    hidden = torch.randn(positions, width, **like).requires_grad_()
    teacher, tokens = hidden.detach() + torch.randn_like(hidden) / 4, torch.randint(VOCAB, (positions,), device=device)
    before = peak_bytes()
    for count in (8, positions):  # the first warms up
        weight.grad = hidden.grad = None
        began = now()
        if way == "plain":
            logits = hidden[:count] @ weight.T, teacher[:count] @ weight.detach().T
            log_p, log_q = (each.float().log_softmax(-1) for each in logits)
            del logits
            log_m = torch.logaddexp(log_p, log_q) - torch.tensor(2.0).log()
            loss = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2
        else:
            term = DivergenceTerm(Scores(teacher[:count], weight.detach()), Objective(divergence_method=way))
            loss = chunked_loss(Scores(hidden[:count], weight), tokens[:count], [term], weight.dtype).total
        loss.backward()
    gradient = weight.numel() * (weight.dtype.itemsize if way == "plain" else 4)  # chunks add theirs up in fp32
    return now() - began, peak_bytes() - before - gradient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--positions", type=int, default=2048)
    parser.add_argument("--hidden_size", type=int, default=2048, help="Qwen3-VL-2B's.")
    args = parser.parse_args()
    print(f"{args.positions} positions, hidden size {args.hidden_size}, on {default_device()}\n")
    print("| Way | Seconds | Against plain | Peak memory | Against plain |\n" + "|---" * 5 + "|")
    results = {}
    for way in ("plain", *METHODS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[way] = seconds, size = pool.submit(measure, way, args.positions, args.hidden_size).result()
        name, (plain_seconds, plain_size) = way if way == "plain" else f"chunked, `{way}`", results["plain"]
        memory = f"{size / 1e9:.1f} GB | {size / plain_size:.2f}"
        print(f"| {name} | {seconds:.3g} | {seconds / plain_seconds:.2f} | {memory} |")


if __name__ == "__main__":
    main()
