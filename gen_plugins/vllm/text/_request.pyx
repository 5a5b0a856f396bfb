# cython: binding=False, auto_pickle=False
"""The text of one request, with the interface of vLLM's `IncrementalDetokenizer`."""

cimport cython

from gen_plugins.text._stops cimport StopMatcher
from gen_plugins.text._table cimport Reader, as_id

cdef enum:
    SHORT_TEXT = 256  # Only text this short is copied to append, which keeps a token's cost flat.


@cython.final
cdef class RequestText:
    """Releases text at the same steps as vLLM does, since parsers match it against the ids."""

    cdef readonly list token_ids
    cdef readonly object error
    cdef Reader reader
    cdef StopMatcher stops
    cdef bint include_stop
    cdef Py_ssize_t min_tokens
    cdef Py_ssize_t reserve  # Characters kept back from each output in case they begin a stop.
    cdef str waiting  # Whole characters of tokens that end inside another.
    cdef list earlier  # With `latest`, the text that has not been let go.
    cdef str latest
    cdef Py_ssize_t taken  # How much of it deltas have had. Cutting it off each time costs a copy.

    def __cinit__(self, Reader reader not None, params, list token_ids not None):
        stop = [params.stop] if isinstance(params.stop, str) else params.stop
        self.reader = reader
        self.token_ids = token_ids
        self.include_stop = params.include_stop_str_in_output
        self.min_tokens = params.min_tokens
        self.stops = StopMatcher(stop) if stop else None
        self.reserve = max(map(len, stop)) - 1 if stop and not self.include_stop else 0
        self.earlier = []
        self.latest = self.waiting = ""

    @property
    def output_token_ids(self):
        return self.token_ids

    def num_output_tokens(self):
        return len(self.token_ids)

    def update(self, new_token_ids, bint stop_terminated):
        """Take the ids up to the first stop string, and return that string or None."""
        cdef Py_ssize_t shown = len(new_token_ids) - (stop_terminated and not self.include_stop)
        cdef str text
        try:
            for token_id in new_token_ids:
                self.token_ids.append(token_id)
                if shown == 0:
                    break
                shown -= 1
                text = self.reader.read(as_id(token_id))
                if self.waiting:
                    text, self.waiting = self.waiting + text, ""
                if self.reader.mid_character() and "\ufffd" not in text:
                    self.waiting = text
                elif self.append(text):
                    return self.stops.found
        except Exception as error:
            self.error = error
            return repr(error)
        return None

    def get_next_output_text(self, bint finished, bint delta):
        if finished and self.waiting:  # Only the character that was cut is dropped.
            waiting, self.waiting = self.waiting, ""
            self.append(waiting)
        cdef str text = self.join()
        cdef Py_ssize_t start = self.taken
        cdef Py_ssize_t end = len(text) if finished else max(len(text) - self.reserve, start)
        if delta:
            self.taken = end
            if end >= len(text) or end > SHORT_TEXT // 4:
                self.latest, self.taken = text[end:], 0
        return text[start:end]

    cdef bint append(self, str text) except -1:
        """Whether the text completed a stop string, and so was cut."""
        cdef Py_ssize_t end = 0
        if self.stops is not None:
            end = self.stops.scan(text, len(self.token_ids) > self.min_tokens)
        if end:
            text = self.join() + text[:end]
            self.latest = text if self.include_stop else text[: -len(self.stops.found)]
        elif len(self.latest) > SHORT_TEXT:
            self.earlier.append(self.latest)
            self.latest = text
        else:
            self.latest = self.latest + text if self.latest else text
        return end > 0

    cdef inline str join(self):
        if self.earlier:
            self.earlier.append(self.latest)
            self.latest = "".join(self.earlier)
            del self.earlier[:]
        return self.latest
