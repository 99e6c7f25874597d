"""How much longer a training step of distilgpt2 takes under watch. It needs transformers.

python -m primrefs.tools.watching.overhead
"""

import importlib
import statistics
import time

import torch

from .session import watch_silently

BATCH, TOKENS, ROUNDS = 2, 128, 7


def main() -> None:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {BATCH} x {TOKENS} tokens"
    )
    print(f"a softmax of 64 elements: {_per_call()}")
    for attention in ("sdpa", "eager"):
        model = models.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)
        print(f"{attention} attention: {_compare(model.train(), model.config.vocab_size)}")


def _per_call(calls: int = 5000) -> str:
    x = torch.full((64,), 0.5, requires_grad=True)

    def microseconds() -> float:
        start = time.process_time()
        for _ in range(calls):
            # A direct call from this package would pass for a ref's, and go unchecked.
            torch.nn.functional.softmax(x, 0)
        return (time.process_time() - start) / calls * 1e6

    plain = microseconds()
    with watch_silently() as report:
        watched = microseconds()
    return f"{plain:.0f} us plain, {watched:.0f} us watched; {report}"


def _compare(model: torch.nn.Module, vocabulary: int) -> str:
    tokens = torch.randint(vocabulary, (BATCH, TOKENS), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        start = time.process_time()
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        return time.process_time() - start

    step()
    plain, watched = [], []
    for _ in range(ROUNDS):
        plain.append(step())
        with watch_silently() as report:
            watched.append(step())
    ratios = sorted(b / a for a, b in zip(plain, watched, strict=True))
    return (
        f"{statistics.median(plain):.2f} s plain, {statistics.median(watched):.2f} s watched, "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}); {report}"
    )


if __name__ == "__main__":
    main()
