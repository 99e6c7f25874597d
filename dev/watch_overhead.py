"""How much longer a training step of distilgpt2 takes under watch, and under anomaly mode.

It needs transformers: python -m dev.watch_overhead
"""

import importlib
import statistics
import time

import torch

from primrefs.tools.watching.session import watch_silently

BATCH, TOKENS, ROUNDS = 2, 128, 7

_STEP = "optimizer.zero_grad(); model(tokens, labels=tokens).loss.backward(); optimizer.step()"


def main() -> None:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    print(
        f"torch {torch.__version__}, {torch.get_num_threads()} threads, {BATCH} x {TOKENS} tokens"
    )
    print(f"a softmax of 64 elements: {_per_call()}")
    for attention in ("sdpa", "eager"):
        model = models.from_pretrained("distilbert/distilgpt2", attn_implementation=attention)
        print(f"{attention} attention: {_compare(model.train(), model.config.vocab_size)}")


def _seconds(source: str, **names: object) -> float:
    """It runs as a user's code: a call from this package would pass for a ref's."""
    program = compile(source, "<a program>", "exec")
    start = time.process_time()
    exec(program, names)
    return time.process_time() - start


def _per_call(calls: int = 2000) -> str:
    x = torch.full((64,), 0.5, requires_grad=True)

    def microseconds() -> float:
        return _seconds(f"for _ in range({calls}): x.softmax(0)", x=x) / calls * 1e6

    plain = microseconds()
    with watch_silently() as report:
        watched = microseconds()
    return f"{plain:.0f} us plain, {watched:.0f} us watched; {report}"


def _compare(model: torch.nn.Module, vocabulary: int) -> str:
    tokens = torch.randint(vocabulary, (BATCH, TOKENS), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        return _seconds(_STEP, model=model, tokens=tokens, optimizer=optimizer)

    step()
    plain, watched, anomalous = [], [], []
    for _ in range(ROUNDS):
        plain.append(step())
        with watch_silently() as report:
            watched.append(step())
        with torch.autograd.set_detect_anomaly(True):
            anomalous.append(step())
    return (
        f"{statistics.median(plain):.2f} s plain, {_ratio(watched, plain)} watched, "
        f"{_ratio(anomalous, plain)} under anomaly mode; {report}"
    )


def _ratio(times: list[float], plain: list[float]) -> str:
    ratios = sorted(a / b for a, b in zip(times, plain, strict=True))
    return f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"


if __name__ == "__main__":
    main()
