"""`TextStreamer` and `TextIteratorStreamer`, which replace the stock ones by a change of import."""

import weakref
from typing import Any

import transformers

from gen_plugins.errors import InputError
from gen_plugins.text import Detokenizer, Stream
from gen_plugins.text.cache import PerTokenizer

_detokenizer = PerTokenizer(lambda tokenizer: Detokenizer.from_tokenizer(weakref.proxy(tokenizer)))


class TextStreamer(transformers.TextStreamer):
    """Prints each character as soon as it is whole. Override `on_finalized_text` to send it on.

    The only decoding option that a table has is `skip_special_tokens`. With any other that is
    set, such as `clean_up_tokenization_spaces=True`, the stock code does the work.

    Args:
        tokenizer: A transformers tokenizer, or a processor that holds one.
        skip_prompt: Print only what is generated.
        **decode_kwargs: As for the tokenizer's `decode`.

    Raises:
        GenPluginsError: From `put`, for a batch of several rows or an id that cannot be decoded.

    Examples:
        >>> import torch
        >>> tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        >>> streamer = TextStreamer(tokenizer)  # For `generate(..., streamer=streamer)`.
        >>> streamer.put(torch.tensor([15496, 47249, 232]))
        Hello😊
    """

    def __init__(self, tokenizer: Any, skip_prompt: bool = False, **decode_kwargs: Any) -> None:
        super().__init__(tokenizer, skip_prompt=skip_prompt, **decode_kwargs)
        options = {"skip_special_tokens": False, **self.decode_kwargs}
        self._skip_special = options.pop("skip_special_tokens")
        self._stock = options.pop("clean_up_tokenization_spaces", False) or bool(options)
        self._stream: Stream | None = None
        if not hasattr(tokenizer, "all_special_tokens"):  # A multimodal processor holds one.
            tokenizer = getattr(tokenizer, "tokenizer", None)
        if hasattr(tokenizer, "all_special_tokens") and not self._stock:
            version = len(tokenizer), len(tokenizer.all_special_tokens)
            self._detokenizer = _detokenizer(tokenizer, version=version)
        else:
            self._stock = True

    def put(self, value: Any) -> None:
        """Take the prompt, and after it each new token or tokens, as a tensor."""
        if self._stock:
            return super().put(value)
        ids = value.tolist()
        if ids and type(ids[0]) is list:
            if len(ids) > 1:
                raise InputError("TextStreamer only supports batch size 1")
            ids = ids[0]
        if (stream := self._stream) is None:
            stream = self._stream = self._detokenizer.stream(
                prompt_ids=ids if self.skip_prompt else (), skip_special_tokens=self._skip_special
            )
            self.next_tokens_are_prompt = False
            if self.skip_prompt:
                return None
        self.on_finalized_text(stream.step(ids[0]) if len(ids) == 1 else stream.push(ids).text)
        if stream.finish_reason:
            self._stream = None
            raise InputError(f"cannot decode the generated tokens: {stream.stop_reason}")

    def end(self) -> None:
        """Give out what was held back, and get ready for another `generate`."""
        if self._stock:
            return super().end()
        stream, self._stream, self.next_tokens_are_prompt = self._stream, None, True
        self.on_finalized_text(stream.finish() if stream else "", stream_end=True)


class TextIteratorStreamer(transformers.TextIteratorStreamer, TextStreamer):
    """An iterator over the text, for a `generate` that runs in another thread.

    It takes the arguments of `TextStreamer`, and `timeout`: the seconds to wait for more text,
    after which iterating raises `queue.Empty`.

    Examples:
        >>> import torch
        >>> tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        >>> streamer = TextIteratorStreamer(tokenizer)
        >>> streamer.put(torch.tensor([15496]))
        >>> streamer.end()
        >>> "".join(streamer)
        'Hello'
    """
