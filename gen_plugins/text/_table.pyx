# cython: binding=False, boundscheck=False, wraparound=False, auto_pickle=False
"""The table from id to bytes, and the reader that turns those bytes into text."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from cpython.number cimport PyNumber_Index
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.unicode cimport (
    PyUnicode_4BYTE_KIND,
    PyUnicode_DecodeUTF8,
    PyUnicode_DecodeUTF8Stateful,
    PyUnicode_FromKindAndData,
)
from libc.string cimport memcpy

from gen_plugins.errors import InputTypeError
from gen_plugins.text.vocabulary import Vocabulary


cdef extern from "_utf8.h":
    Py_ssize_t decode_utf8(const char*, Py_ssize_t, Py_UCS4*, Py_ssize_t*) noexcept


cdef enum:  # Flags of an entry.
    UNKNOWN = 1
    SPECIAL = 2
    WHOLE = 4  # Valid UTF-8 on its own.
    LONG = 8  # Over STRIDE bytes.

cdef enum:
    STRIDE = 16  # A copy of this fixed size is one instruction. Buffers leave room for it.
    BLOCK = 256  # Ids looked up at a time in bulk.
    SHORT = 64  # Bytes that `settle` takes.


cdef Py_ssize_t unusual_id(object token_id) except -2:
    try:
        value = PyNumber_Index(token_id)
    except TypeError:
        raise InputTypeError(
            f"a token id must be an integer, not {type(token_id).__name__}"
        ) from None
    return value if 0 <= value < 1 << 31 else -1


cdef list as_list(object ids):
    """A list, array, tensor or other iterable of ids as a list."""
    if type(ids) is list:
        return ids
    items = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(items, (str, bytes)):
        try:
            return list(iter(items))
        except TypeError:
            pass
    raise InputTypeError(f"token ids must be a sequence of integers, not {type(items).__name__}")


cpdef list as_ids(object ids):
    """A new list of plain ints, each checked."""
    return [item if type(item) is int else as_id(item) for item in as_list(ids)]


cdef class Reader:
    """Turns the ids of one sequence into text, holding back what may yet change."""

    cpdef str read(self, Py_ssize_t token_id):
        """The text that the token completes."""
        raise NotImplementedError

    cpdef str read_all(self, list ids):
        return "".join([self.read(as_id(token_id)) for token_id in ids])

    cpdef str flush(self):
        """Give up whatever is held back."""
        raise NotImplementedError

    cpdef bint mid_character(self):
        """Whether the bytes so far are known to end inside a character."""
        return False

    cpdef bytes piece(self, Py_ssize_t token_id):
        """The token's own bytes."""
        raise NotImplementedError


@cython.final
cdef class Table:
    """A `Vocabulary` packed for look-up. One more row, marked UNKNOWN, serves all other ids."""

    def __cinit__(self, vocabulary):
        cdef list pieces = list(vocabulary.pieces)
        cdef list openers = list(vocabulary.openers or ())
        cdef Py_ssize_t row, end = 0
        cdef bytes piece, opener
        self.size = len(pieces)
        self.opens_until_text = vocabulary.opens_until_text
        self.texts = [None] * (self.size + 1)
        self.entries = self.openers = <Entry*>PyMem_Calloc(
            (self.size + 1) * (2 if openers else 1), sizeof(Entry)
        )
        if self.entries == NULL:
            raise MemoryError
        for row in range(self.size):
            piece = pieces[row]
            self.entries[row] = Entry(end, len(piece), flags_of(piece))
            end += len(piece)
        self.entries[self.size].flags = UNKNOWN
        for token_id in vocabulary.special:
            self.entries[self.row(as_id(token_id))].flags |= SPECIAL

        if openers:
            self.openers += self.size + 1
        for row in range(min(len(openers), self.size)):
            piece, opener = pieces[row], openers[row]
            self.openers[row].length = len(opener)
            if opener and not piece:
                self.entries[row].flags ^= UNKNOWN | WHOLE
            if piece.endswith(opener):  # Nearly always, so it needs no bytes of its own.
                self.openers[row].start = self.entries[row].start + len(piece) - len(opener)
            else:
                self.openers[row].start = end
                pieces.append(opener)
                end += len(opener)
        pieces.append(bytes(STRIDE))
        self.blob = b"".join(pieces)

    def __dealloc__(self):
        PyMem_Free(self.entries)

    def __reduce__(self):
        return Table, (self.vocabulary(),)

    def vocabulary(self):
        """Unpack the table."""
        return Vocabulary(
            [self.bytes_of(self.entries[row]) for row in range(self.size)],
            {row for row in range(self.size) if self.entries[row].flags & SPECIAL},
            None
            if self.openers == self.entries
            else [self.bytes_of(self.openers[row]) for row in range(self.size)],
            self.opens_until_text,
        )

    def reader(self, prompt_ids, bint skip_special_tokens):
        return TableReader(self, as_list(prompt_ids), skip_special_tokens)

    def decode(self, ids, bint skip_special_tokens):
        cdef TableReader reader = TableReader(self, [], skip_special_tokens)
        return reader.read_all(as_list(ids)) + reader.flush()

    def token_bytes(self, token_id):
        return self.bytes_of(self.entries[self.row(as_id(token_id))])

    def whole_texts(self, ids):
        """Each token's own text, or U+FFFD if it is not valid UTF-8 on its own."""
        cdef list texts = []
        cdef Py_ssize_t row
        for token_id in as_list(ids):
            row = self.row(as_id(token_id))
            whole = self.entries[row].flags & (WHOLE | UNKNOWN)
            texts.append(self.text_of(row) if whole else "\ufffd")
        return texts

    cdef inline Py_ssize_t row(self, Py_ssize_t token_id) noexcept:
        return token_id if <size_t>token_id < <size_t>self.size else self.size

    cdef bytes bytes_of(self, Entry entry):
        return (<const char*>self.blob)[entry.start : entry.start + entry.length]

    cdef inline str text_of(self, Py_ssize_t row):
        """Made on first use and then shared, so that a step allocates nothing.

        A special token's is not kept: a reader gives out a kept text without looking at flags.
        """
        text = self.texts[row]
        if text is None:
            text = self.bytes_of(self.entries[row]).decode()
            if not self.entries[row].flags & SPECIAL:
                self.texts[row] = text
        return <str>text


cdef int flags_of(bytes piece) except -1:
    if not piece:
        return UNKNOWN
    cdef int flags = LONG if len(piece) > STRIDE else 0
    try:
        PyUnicode_DecodeUTF8(piece, len(piece), NULL)
    except UnicodeDecodeError:
        return flags
    return flags | WHOLE


@cython.final
cdef class TableReader(Reader):
    """Looks each id up once. Its state is the start of one character: three bytes at most."""

    def __cinit__(self, Table table not None, list prompt_ids not None, bint skip_special_tokens):
        self.table = table
        self.hidden = UNKNOWN | (SPECIAL if skip_special_tokens else 0)
        self.started = table.openers == table.entries
        self.prime(prompt_ids)

    cdef int prime(self, list prompt_ids) except -1:
        """UTF-8 finds its footing within four bytes, so the rest of a prompt is never read."""
        cdef Py_ssize_t row, size = 0
        cdef list tail = []
        for token_id in prompt_ids.__reversed__():
            row = self.table.row(as_id(token_id))
            if not self.table.entries[row].flags & self.hidden:
                tail.append(row)
                size += self.table.entries[row].length
                if size >= 4 and self.table.openers[row].length:
                    break
        for row in reversed(tail):
            self.read(row)
        return 0

    cpdef str read(self, Py_ssize_t token_id):
        cdef Py_ssize_t row = self.table.row(token_id)
        if self.started and not self.carried:
            if self.table.texts[row] is not None:
                return <str>self.table.texts[row]
            if self.table.entries[row].flags & (WHOLE | self.hidden) == WHOLE:
                return self.table.text_of(row)
        return self.feed(self.take(row))

    cpdef str read_all(self, list ids):
        cdef Entry[BLOCK] block
        cdef Entry odd
        cdef const char* blob = self.table.blob
        cdef char* data = NULL
        cdef Py_ssize_t i, count, needed, done = 0, size = self.carried, room = 0
        try:
            while done < len(ids):
                count = self.look_up(ids, done, block)
                done += count
                odd = Entry(0, 0, 0)
                if count < BLOCK and done < len(ids):  # `as_id` can run code that changes `ids`.
                    odd = self.take(self.table.row(as_id(ids[done])))
                    done += 1
                needed = size + count * STRIDE + odd.length
                if needed >= room:
                    room = max(2 * needed, 8 * len(ids))
                    data = resize(data, room)
                for i in range(count):
                    memcpy(data + size, blob + block[i].start, STRIDE)
                    size += block[i].length
                memcpy(data + size, blob + odd.start, odd.length)
                size += odd.length
            if data == NULL:
                return ""
            memcpy(data, self.carry, self.carried)
            return self.settle_long(data, size)
        finally:
            PyMem_Free(data)

    cdef Py_ssize_t look_up(self, list ids, Py_ssize_t start, Entry* block) noexcept:
        """Fill a block from `start` on, up to the first id that needs care. Returns its length.

        Looking up apart from copying lets the cache misses of each overlap.
        """
        cdef PyObject** items = PySequence_Fast_ITEMS(ids) + start
        cdef const Entry* entries = self.table.entries
        cdef size_t token_id, size = self.table.size
        cdef uint8_t needs_care = self.hidden | LONG
        cdef Py_ssize_t i, count = min(BLOCK, len(ids) - start) if self.started else 0
        for i in range(count):
            token_id = small_id(items[i])
            if token_id >= size or entries[token_id].flags & needs_care:
                return i
            block[i] = entries[token_id]
        return count

    cpdef str flush(self):
        if not self.carried:
            return ""
        self.carried = 0
        return "\ufffd"

    cpdef bint mid_character(self):
        return self.carried > 0

    cpdef bytes piece(self, Py_ssize_t token_id):
        return self.table.bytes_of(self.table.entries[self.table.row(token_id)])

    cdef inline Entry take(self, Py_ssize_t row) noexcept:
        """The bytes that a token adds at this point of the text."""
        cdef Entry entry = self.table.entries[row]
        if entry.flags & self.hidden:
            entry.length = 0
        elif not self.started:
            entry = self.table.openers[row]
            self.started = entry.length or not self.table.opens_until_text
        return entry

    cdef inline str feed(self, Entry entry):
        cdef char[SHORT] joined
        cdef Py_ssize_t size = self.carried + entry.length
        if entry.length > STRIDE:
            long_piece = self.carry[: self.carried] + self.table.bytes_of(entry)
            return self.settle_long(long_piece, size)
        memcpy(joined, self.carry, sizeof(self.carry))
        memcpy(joined + self.carried, <const char*>self.table.blob + entry.start, STRIDE)
        return self.settle(joined, size)

    cdef inline str settle(self, const char* data, Py_ssize_t size):
        """Decode a few bytes, all but an unfinished last character, which becomes the carry."""
        cdef Py_UCS4[SHORT] characters
        cdef Py_ssize_t used, count = decode_utf8(data, size, characters, &used)
        self.carried = size - used
        memcpy(self.carry, data + used, sizeof(self.carry))
        return PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, characters, count) if count else ""

    cdef str settle_long(self, const char* data, Py_ssize_t size):
        """Python's decoder is the faster on long text, but may leave bytes that are past saving."""
        cdef char[SHORT] rest
        cdef Py_ssize_t used
        cdef str text = PyUnicode_DecodeUTF8Stateful(data, size, "replace", &used)
        memcpy(rest, data + used, size - used)
        return text + self.settle(rest, size - used)


cdef char* resize(char* data, Py_ssize_t size) except NULL:
    cdef char* resized = <char*>PyMem_Realloc(data, size)
    if resized == NULL:
        raise MemoryError
    return resized
