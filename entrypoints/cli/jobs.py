"""From a line's fields to what one prompt is searched with."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError, MissingFileError, require
from gen_plugins.text import files
from gen_plugins.trie.bonuses import Booster
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.trie import Trie
from gen_plugins.trie.where import from_json

from .flags import as_boost
from .lines import FILTERS


class Job(NamedTuple):
    """One prompt, with the items that it may get and their bonuses."""

    token_ids: list[int]
    boost: Any
    trie: Trie  # After the filters.
    filters: dict[str, Any]  # `include`, `exclude` and `where`, for an engine with its own trie.


class Checkpoint(NamedTuple):
    """A model's Hub name or folder, and its revision."""

    name: str
    revision: str | None

    def load(self, kind: str, **options: Any) -> Any:
        """Load a part of it with a class of transformers, such as "AutoTokenizer"."""
        if self.name.startswith((".", "/", "~")) and not Path(self.name).is_dir():
            raise InputError(f"cannot load the model {self.name}: there is no such folder")
        transformers = require("transformers", "transformers")
        transformers.logging.disable_progress_bar()
        try:
            return getattr(transformers, kind).from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self.name}: {error}") from error

    def tokenizer(self) -> Any:
        """None if the checkpoint has none, as is usual for a model trained on IDs alone."""
        folder = None
        with suppress(MissingFileError):  # `load` has the better message.
            folder = files.locate(self.name, self.revision)
        try:  # For some models, AutoTokenizer would make up a tokenizer with no words.
            if folder is not None:
                files.choose(folder)
        except MissingFileError:
            return None
        return self.load("AutoTokenizer")

    def eos_token_ids(self) -> list[int]:
        ids = None
        with suppress(InputError):  # vLLM runs models whose configuration transformers cannot read.
            ids = getattr(self.load("AutoConfig"), "eos_token_id", None)
        return ids if isinstance(ids, list) else [] if ids is None else [ids]


class Jobs:
    """Makes each prompt's `Job`. It holds the trie, the tokenizer, and the flags for all lines."""

    def __init__(
        self, model: Checkpoint, path: Path, where: str | None, boost: str | None, *, chat: bool
    ) -> None:
        self.model, self.path, self.catalog, self._chat = model, path, Trie.load(path), chat
        self._where = None if where is None else from_json(where)
        self._matching = self.catalog.filter(where=self._where)
        self._boost = as_boost(boost)
        Booster(self._boost).on(self._matching, None)  # Cheap checks come before the slow import.
        self.tokenizer = model.tokenizer()
        if self.tokenizer is not None:
            check_tokenizer(self._matching, self.tokenizer)

    def of(self, given: dict[str, Any]) -> Job:
        """The job of a line. Its filters narrow `--where`, and its boost replaces `--boost`."""
        token_ids = self._encode(given.get("prompt"), given.get("messages"))
        trie = self._matching.filter(**{key: given[key] for key in FILTERS if key in given})
        filters = {key: given.get(key) for key in ("include", "exclude", "where")}
        own, shared = filters["where"], self._where
        filters["where"] = {"$and": [shared, own]} if shared and own else own or shared
        return Job(token_ids, given.get("boost", self._boost), trie, filters)

    def _encode(self, prompt: Any, messages: Any) -> list[int]:
        if isinstance(prompt, list) and all(type(token) is int for token in prompt):
            return prompt
        if messages is None and not isinstance(prompt, str):
            raise InputTypeError(f"prompt must be text or token ids, not {prompt!r:.60}")
        if self.tokenizer is None:
            raise InputError(f"{self.model.name} has no tokenizer, so a prompt must be token ids")
        if self._chat and messages is None:
            messages = [{"role": "user", "content": prompt}]
        if messages is not None and not self.tokenizer.chat_template:
            raise InputError(f"{self.model.name} has no chat template, for --chat or messages")
        from gen_plugins.hf.inputs.texts import encoded

        return encoded([prompt if messages is None else {"messages": messages}], self.tokenizer)[0]
