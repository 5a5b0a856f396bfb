"""A transformers model with its tokenizer, as `gen-plugins search` uses them."""

from pathlib import Path
from typing import Any, NamedTuple

from gen_plugins.errors import InputError, InputTypeError, require
from gen_plugins.trie.fit import check_tokenizer
from gen_plugins.trie.trie import Trie


class Job(NamedTuple):
    token_ids: list[int]
    trie: Trie
    boost: Any


class Searcher:
    """`options` are those of `hf.search`."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        trie: Trie,
        options: dict[str, Any],
        device: str | None,
        dtype: str | None,
    ) -> None:
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise InputError(f"cannot load the model {name}: there is no such folder")
        self._name, self._revision, self._options, self._dtype = name, revision, options, dtype
        self._transformers = require("transformers", "transformers")
        self._transformers.logging.disable_progress_bar()
        self._device, self._model = _usable(device), None
        self._tokenizer = self._load(self._transformers.AutoTokenizer)
        check_tokenizer(trie, self._tokenizer)

    def encode(self, prompt: Any) -> list[int]:
        """`prompt` is text, or token ids."""
        if isinstance(prompt, str):
            try:
                return self._tokenizer(prompt.encode().decode()).input_ids
            except UnicodeError:
                raise InputError("the prompt is not valid Unicode") from None
        if not isinstance(prompt, list) or not all(type(token) is int for token in prompt):
            raise InputTypeError(f"prompt must be text or token ids, not {prompt!r:.60}")
        return prompt

    def encode_chat(self, messages: Any) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InputError(f"{self._name} has no chat template; leave out --chat and messages")
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise InputTypeError(f"messages must be a list of objects, not {messages!r:.60}")
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(f"the chat template refuses the messages: {error!s:.200}") from None

    def load_model(self) -> Any:
        if self._model is None:
            kinds = self._transformers
            seq2seq = self._load(kinds.AutoConfig).is_encoder_decoder
            kind = kinds.AutoModelForSeq2SeqLM if seq2seq else kinds.AutoModelForCausalLM
            dtype = self._dtype or ("float32" if self._device.type == "cpu" else "auto")
            self._model = self._load(kind, dtype=dtype).to(self._device)
        return self._model

    def search(self, jobs: list[Job]) -> list[list[dict[str, Any]]]:
        """The hits of each, with their text."""
        from gen_plugins import hf

        prompts, tries, boosts = map(list, zip(*jobs, strict=True))
        found = hf.search(self.load_model(), tries, prompts, boost=boosts, **self._options)
        decode = self._tokenizer.decode
        return [[{"text": decode(hit.token_ids), **vars(hit)} for hit in hits] for hits in found]

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(
                self._name, revision=self._revision, trust_remote_code=False, **options
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self._name}: {error}") from error


def _usable(device: str | None) -> Any:
    torch = require("torch", "transformers")
    try:
        return torch.empty(
            0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"--device {device}: {error!s:.200}") from None
