"""A tokenizer with no `tokenizers` backend, made to encode and spell the model's output."""

from typing import Any

from gen_plugins.errors import InputError
from gen_plugins.text import live
from gen_plugins.text.families.hub_decoders import to_alphabet


class PythonTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._size, self._tekken = len(tokenizer), live.tekkenizer_in(tokenizer)
        self.cannot_encode: Exception | None = None
        if hasattr(tokenizer, "spm_target"):  # Marian. The caller's own stays in its source mode.
            tokenizer, source = object.__new__(type(tokenizer)), tokenizer
            vars(tokenizer).update(vars(source))
            tokenizer._switch_to_target_mode()
            self._size = len(tokenizer.decoder) if tokenizer.separate_vocabs else self._size
        elif (
            hasattr(tokenizer, "get_tgt_vocab")
            and tokenizer.get_tgt_vocab() != tokenizer.get_src_vocab()
        ):
            self._size = len(tokenizer.get_tgt_vocab())
            self.cannot_encode = InputError(
                f"{type(tokenizer).__name__} encodes only the source language, and items are in "
                "the target's. Give their token ids"
            )
        self._tokenizer = tokenizer
        self.unknown_id = getattr(tokenizer, "unk_token_id", None)
        self.eos_token_id = getattr(tokenizer, "eos_token_id", None)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def id_to_token(self, token: int) -> str | None:
        """Spell a token as tokenizer.json does: "Ġend", where Mistral's own class has " end"."""
        if self._tekken and self._tekken.num_special_tokens <= token < self._size:
            return to_alphabet(self._tekken.id_to_byte_piece(token))
        return self._own_spelling(token)

    def token_to_id(self, token: str) -> int | None:
        found = self._tokenizer.convert_tokens_to_ids([token])[0]
        return found if found is not None and self._own_spelling(found) == token else None

    def _own_spelling(self, token: int) -> str | None:
        name = self._tokenizer.convert_ids_to_tokens([token])[0] if token < self._size else None
        return None if name is None else str(name)
