"""What became of each claim. The stored results give the manual its marks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

import msgspec

from primrefs.tools.files import write_whole

FOLDER = Path(__file__).parent / "results"
Verdict = Literal["proved", "refuted", "not proved"]
VERDICTS = get_args(Verdict)
CLAIMS = {
    "rule 1": "NaN propagates",
    "rule 2": "no new NaN in a gradient",
    "value": "the value with its sign of zero",
    "gradient": "the gradient with its ties",
}
"""Each claim's name, and how the manual words it."""


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    op: str
    claim: str
    dtype: str
    parameters: str
    verdict: Verdict
    detail: str = ""
    """Why it is not proved, or the counterexample with what torch computed for it."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.op, self.claim, self.dtype, self.parameters

    def __str__(self) -> str:
        call = f"{self.op}(x, {self.parameters})" if self.parameters else self.op
        line = f"{self.verdict:10}  {call}, {self.claim}, {self.dtype}"
        return f"{line}: {self.detail}" if self.detail else line


def load(target: str) -> list[Result]:
    return msgspec.json.Decoder(Result).decode_lines((FOLDER / f"{target}.jsonl").read_bytes())


def save(target: str, results: Iterable[Result]) -> None:
    lines = msgspec.json.Encoder().encode_lines(sorted(results, key=lambda result: result.key))
    write_whole(FOLDER / f"{target}.jsonl", lines.decode())
