"""The arguments and flags that several commands share, and how they are read."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gen_plugins.beam.options import Renormalize
from gen_plugins.errors import InputError, parse_json


class Over(StrEnum):
    """The tokens that a softmax is over."""

    vocabulary = "vocabulary"
    allowed = "allowed"
    catalog = "catalog"

    @property
    def renormalize(self) -> Renormalize:
        """The same choice, as a search takes it."""
        return "catalog" if self is Over.catalog else self is Over.allowed


Precision = StrEnum("Precision", "auto float32 bfloat16 float16")
EngineName = StrEnum("EngineName", "transformers vllm")


Model = Annotated[str, typer.Argument(help="A model's Hub name or folder.")]
TrieFile = Annotated[Path, typer.Argument(help="A trie file.")]
Chat = Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's turn.")]
MaxNewTokens = Annotated[int | None, typer.Option(help="Default: enough for any item.")]
LengthPenalty = Annotated[float, typer.Option(help="Above 0, it favours long items.")]
Softmax = Annotated[Over, typer.Option(help="What the softmax is over: all tokens, or fewer.")]
ScoreEos = Annotated[
    bool | None,
    typer.Option(
        "--score-eos/--no-score-eos", help="Score EOS after an item. Default: as suits the catalog."
    ),
]
MaxNodes = Annotated[
    int | None,
    typer.Option(help="The most nodes that an exact search runs. Default: 64 a hit, or 4,096."),
]
Where = Annotated[str | None, typer.Option(help="A filter on attributes.", metavar="JSON")]
Boost = Annotated[
    str | None, typer.Option(help="Bonuses by item id, or an attribute.", metavar="JSON|NAME")
]
Engine = Annotated[EngineName, typer.Option("--engine", help="What runs the model.")]
EngineArgs = Annotated[
    str | None, typer.Option(help="For vLLM: more arguments of its LLM class.", metavar="JSON")
]
Device = Annotated[
    str | None, typer.Option(help="For transformers. Default: cuda if there is one.")
]
Dtype = Annotated[
    Precision | None,
    typer.Option(help="Default: the model's own, but float32 for transformers on a CPU."),
]
Revision = Annotated[str | None, typer.Option(help="The model's revision on the Hub.")]
PromptColumn = Annotated[str, typer.Option(help="The column of --input that has the prompts.")]
Format = Annotated[str | None, typer.Option(help="The file's reader, if not the extension's.")]
Encoding = Annotated[str | None, typer.Option(help="For text that is not Unicode, such as cp1252.")]
Delimiter = Annotated[
    str | None,
    typer.Option(
        help="What separates a table's cells.", callback=lambda text: text and unescaped(text)
    ),
]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether a table has a header.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def unescaped(text: str) -> str:
    r"""Read `\n`, `\t` and `\\` in a flag's value."""
    return re.sub(r"\\([nt\\])", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], "\\"), text)


def integers(text: str | None, flag: str) -> tuple[int, ...]:
    """Read a flag's list of integers, such as `128,256`."""
    try:
        return tuple(int(part) for part in (text or "").replace(",", " ").split())
    except ValueError:
        raise InputError(f"{flag} takes integers such as 128,256, not {text!r:.60}") from None


def json_object(text: str, flag: str) -> dict[str, Any]:
    """Read a flag's JSON object."""
    given = parse_json(text, flag)
    if not isinstance(given, dict):
        raise InputError(f"{flag} must be a JSON object, not {text!r:.60}")
    return given


def as_boost(text: str | None) -> Any:
    """Read `--boost`: bonuses by item id, or else the name of an attribute."""
    return json_object(text, "--boost") if text and text.lstrip().startswith("{") else text
