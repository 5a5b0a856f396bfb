# cython: binding=False, auto_pickle=False, embedsignature=True, embedsignature.format=clinic
# cython: always_allow_keywords=False
"""A reader with stop conditions: the stream that users hold."""

cimport cython
from libc.stdint cimport uint8_t

from gen_plugins.text._stops cimport StopMatcher
from gen_plugins.text._table cimport Reader, TableReader, as_id, as_ids

from gen_plugins.errors import InputError, InputTypeError
from gen_plugins.text.chunk import Chunk, Token


@cython.final
cdef class Stream:
    """The text of one sequence as it is generated. `Detokenizer.stream` makes one.

    Attributes:
        finish_reason: None while the stream is open, then "stop" or "error".
        stop_reason: The stop string, the stop token's id, or the error's message.
    Example:
        >>> stream = Detokenizer.from_pretrained("openai-community/gpt2").stream()
    """

    cdef readonly object finish_reason
    cdef readonly object stop_reason
    cdef Reader reader
    cdef StopMatcher stops
    cdef frozenset stop_ids
    cdef uint8_t[256] may_stop  # By an id's low byte. Asking the set would make an int each time.
    cdef bint include_stop
    cdef Py_ssize_t min_tokens
    cdef Py_ssize_t consumed
    cdef bint plain  # No stop conditions, and a reader that cannot fail.
    cdef str held  # Text that may be the start of a stop string.
    cdef str completed  # What the latest token completed, held or not.

    def __cinit__(self, Reader reader not None, stop, stop_token_ids, include_stop, min_tokens):
        self.reader = reader
        self.stops = StopMatcher(stop) if stop else None
        self.stop_ids = frozenset(stop_token_ids)
        for token_id in self.stop_ids:
            self.may_stop[token_id & 255] = True
        self.include_stop = include_stop
        self.min_tokens = min_tokens
        self.plain = not stop and not self.stop_ids and isinstance(reader, TableReader)
        self.held = ""

    def step(self, token_id, /):
        """Decode one more token.

        Args:
            token_id: The token's id. One outside the vocabulary is empty.
        Returns:
            The new text: "" while a character or a possible stop string is incomplete.
        Raises:
            TypeError: The id is not an integer. The stream stays as it was.
        Example:
            >>> Detokenizer.from_pretrained("openai-community/gpt2").stream().step(15496)
            'Hello'
        """
        cdef Py_ssize_t checked = as_id(token_id)
        if self.plain:
            return self.reader.read(checked)
        try:
            return "" if self.finish_reason is not None else self.advance(checked)
        except Exception as error:
            return self.fail(error)

    def push(self, ids, *, logprobs=None):
        """Decode several tokens, up to any stop.

        Args:
            ids: A list, array or tensor of token ids, [tokens].
            logprobs: A number for each id, [tokens]. Only then is `Chunk.tokens` made.
        Returns:
            A `Chunk` with the new text and the ids that were consumed.
        Raises:
            TypeError, ValueError: An id is not an integer, or `logprobs` does not match `ids`.
        Example:
            >>> stream = Detokenizer.from_pretrained("openai-community/gpt2").stream()
            >>> stream.push([15496, 995]).text
            'Hello world'
        """
        cdef list token_ids = as_ids(ids), texts = []
        cdef list tokens = None if logprobs is None else []
        cdef list values = None if logprobs is None else as_floats(logprobs, len(token_ids))
        cdef Py_ssize_t checked
        try:
            for token_id in token_ids:
                if self.finish_reason is not None:
                    break
                checked = as_id(token_id)
                texts.append(self.advance(checked))
                if tokens is not None:
                    piece = self.reader.piece(checked)
                    tokens.append(Token(token_id, self.completed, piece, values[len(tokens)]))
            del token_ids[len(texts):]
        except Exception as error:
            del token_ids[len(texts if tokens is None else tokens):]
            texts.append(self.fail(error))
        return Chunk("".join(texts), token_ids, tokens, self.finish_reason)

    def finish(self):
        """End the text.

        Returns:
            Whatever was held back. An unfinished character becomes U+FFFD.
        Example:
            >>> stream = Detokenizer.from_pretrained("openai-community/gpt2").stream(stop="Hello!")
            >>> stream.step(15496), stream.finish()
            ('', 'Hello')
        """
        if self.finish_reason is not None:
            return ""
        return self.screen(self.reader.flush()) + self.release()

    cdef str advance(self, Py_ssize_t token_id):
        self.consumed += 1
        if self.may_stop[token_id & 255] and self.armed() and token_id in self.stop_ids:
            self.completed = self.reader.read(token_id) if self.include_stop else ""
            self.completed += self.reader.flush()
            text = self.screen(self.completed)
            if self.finish_reason is None:
                self.close("stop", token_id)
            return text + self.release()
        self.completed = self.reader.read(token_id)
        return self.screen(self.completed)

    cdef str screen(self, str fresh):
        """The text, held or fresh, that is clear of stop strings."""
        if self.stops is None:
            return fresh
        cdef Py_ssize_t end = self.stops.scan(fresh, self.armed())
        if end:
            self.close("stop", self.stops.found)
            text = self.release() + fresh[:end]
            return text if self.include_stop else text[: -len(self.stops.found)]
        if self.include_stop or not (self.held or self.stops.partial):
            return fresh
        text = self.held + fresh
        cdef Py_ssize_t clear = max(len(text) - self.stops.partial, 0)
        self.held = text[clear:]
        return text[:clear]

    cdef inline bint armed(self) noexcept:
        return self.consumed > self.min_tokens or not self.min_tokens

    cdef str release(self):
        text, self.held = self.held, ""
        return text

    cdef str fail(self, error):
        text = self.finish()
        self.close("error", f"{type(error).__name__}: {error}")
        return text

    cdef void close(self, finish_reason, stop_reason) noexcept:
        self.finish_reason, self.stop_reason, self.plain = finish_reason, stop_reason, False


cdef list as_floats(logprobs, Py_ssize_t count):
    try:
        values = [<double>value for value in logprobs]
    except (TypeError, ValueError, OverflowError):
        raise InputTypeError("logprobs must be a sequence of numbers, one for each id") from None
    if len(values) != count:
        raise InputError(f"got {len(values)} logprobs for {count} ids; each id needs one")
    return values
