# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The ranker: one loop that walks each beam's moves, scores them and keeps the best.

`ranking.py` says what goes in and what comes out, and `kernels/best_moves.py` what a *place* is.
"""

cimport cython
from libc.math cimport INFINITY, exp, expm1, fabs, log, log1p
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

import numpy as np

from gen_plugins.trie._bonuses cimport BonusTable
from gen_plugins.trie._walk cimport (
    FINISHES_TWIN, GOES_ON, IS_EOS, IS_TOO_LONG, Cutoff, MoveList, Walker, lower_bound,
)

cdef double FLOOR = -1e30  # Stands in for -inf where a difference is taken.

# One row of a shortlist, in the order of the fields of `Shortlist`.
cdef struct Entry:
    double row, token, target, ends, within_cap, logprob, chance, merit, bonus

cdef enum:
    FIELDS = 9
    UNUSABLE = IS_TOO_LONG  # The kind of a move that cannot be made, also given to a losing EOS.

# A heap holds these, and not whole entries, so that there is little to move.
cdef struct Ranked:
    double value
    int64_t order  # Breaks ties: the lower wins.
    int64_t slot  # Where its entry is.

cdef struct Heap:  # The best `limit` moves so far. Once it is full, the worst is first.
    Ranked* ranked
    Entry* entries
    Py_ssize_t size, limit


cdef inline bint is_worse(Ranked one, Ranked other) noexcept nogil:
    return one.value < other.value or (one.value == other.value and one.order > other.order)


cdef inline void sink(Heap* heap, Py_ssize_t at, Ranked moving) noexcept nogil:
    cdef Py_ssize_t child
    while 2 * at + 1 < heap.size:
        child = 2 * at + 1
        child += child + 1 < heap.size and is_worse(heap.ranked[child + 1], heap.ranked[child])
        if not is_worse(heap.ranked[child], moving):
            break
        heap.ranked[at], at = heap.ranked[child], child
    heap.ranked[at] = moving


cdef inline void offer(Heap* heap, Ranked new, const Entry* entry) noexcept nogil:
    cdef Py_ssize_t at
    if heap.size < heap.limit:
        new.slot = heap.size
        heap.ranked[heap.size], heap.entries[heap.size] = new, entry[0]
        heap.size += 1
        for at in range(heap.size // 2 - 1 if heap.size == heap.limit else -1, -1, -1):
            sink(heap, at, heap.ranked[at])
    elif heap.limit and is_worse(heap.ranked[0], new):
        new.slot = heap.ranked[0].slot
        heap.entries[new.slot] = entry[0]
        sink(heap, 0, new)


cdef inline double bar_of(const Heap* heap) noexcept nogil:
    """What a move must reach to get in."""
    return heap.ranked[0].value if 0 < heap.limit == heap.size else -INFINITY


cdef inline uint64_t split_mix(uint64_t state) noexcept nogil:
    state += 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL
    return state ^ (state >> 31)


cdef inline double gumbel_noise(uint64_t seed, uint64_t move) noexcept nogil:
    cdef uint64_t bits = split_mix(split_mix(move) + seed) & ((1ULL << 52) - 1)
    return -log(-log((bits + 0.5) / (1ULL << 52)))


cdef void log_softmax(double* values, const uint8_t* kinds, Py_ssize_t count,
                      uint8_t left_out) noexcept nogil:
    """Take a log-softmax in place, over the moves whose kind is not `left_out`."""
    cdef double largest = -INFINITY, total = 0
    cdef Py_ssize_t at
    for at in range(count):
        values[at] = max(values[at], FLOOR)
        if kinds[at] != left_out:
            largest = max(largest, values[at])
    for at in range(count):
        values[at] -= largest
        if kinds[at] != left_out:
            total += exp(values[at])
    total = log(total)
    for at in range(count):
        values[at] -= total


cdef bint mark_listed(const int32_t* nodes, Py_ssize_t count, Py_ssize_t first, Py_ssize_t end,
                      uint8_t* marks) noexcept nogil:
    """Mark those of the sorted `nodes` that are from `first` to `end`. Returns whether any is."""
    cdef Py_ssize_t low = lower_bound(nodes, 0, count if nodes else 0, first), at = low
    while nodes and at < count and nodes[at] < end:
        marks[nodes[at] - first], at = True, at + 1
    return at > low


@cython.final
@cython.auto_pickle(False)
cdef class Rules:
    """What the loop needs to know of one prompt."""

    cdef Walker walker
    cdef const int32_t[::1] eos
    cdef BonusTable bonuses
    cdef Py_ssize_t highest_token, shortest
    cdef bint over_allowed, samples
    cdef double temperature
    cdef uint64_t seed

    def __cinit__(self, Walker walker not None, eos not None, BonusTable bonuses, *, highest_token,
                  shortest, over_allowed, samples, temperature, int64_t seed):
        self.walker, self.eos, self.bonuses = walker, eos, bonuses
        self.highest_token, self.shortest, self.over_allowed = highest_token, shortest, over_allowed
        self.samples, self.temperature, self.seed = samples, temperature, <uint64_t>seed


cdef inline int32_t token_at(Rules rules, Py_ssize_t node, Py_ssize_t ends, Py_ssize_t place) noexcept:
    """The token at one of a node's places, counted from its first."""
    if place < ends:
        return rules.eos[place]
    return rules.walker.tokens[rules.walker.offsets[node] + place - ends]


@cython.final
@cython.auto_pickle(False)
cdef class Ranker:
    """Ranks one step: give the `add_` methods all rows in order, then call `finish`."""

    cdef list rules, buffers
    cdef const int64_t[::1] prompts, nodes, depths, tokens_left, pools, groups
    cdef const int64_t[:, ::1] limits, group_limits
    cdef const double[::1] logprobs, chances, merits, bonuses
    cdef Py_ssize_t row, written
    cdef double[:, ::1] shortlist
    cdef uint8_t[::1] is_broken
    # Where `add_places` lays a row out by token: the scores, and 1 for those that are to be listed.
    cdef double[::1] by_token
    cdef float[::1] is_listed
    # Each is a pair: for the moves onward, and for those that end an item.
    cdef Heap pool_heaps[2]
    cdef Heap group_heaps[2]
    cdef Heap within_cap[2]  # The best of what the pool's groups have kept.
    # The moves of the row at hand.
    cdef MoveList moves
    cdef double* move_logprobs
    cdef double* move_chances
    cdef double* move_merits
    cdef double* move_bonuses

    def __cinit__(self, list rules not None, step):
        beams, self.rules, self.buffers = step.beams, rules, []
        self.by_token = np.empty(0)
        self.prompts, self.nodes, self.depths = beams.at.prompts, beams.at.nodes, beams.at.depths
        self.logprobs, self.chances = beams.logprobs, beams.chances
        self.merits, self.bonuses = beams.merits, beams.bonuses
        self.tokens_left, self.pools, self.limits = step.tokens_left, step.pools, step.limits
        self.groups, self.group_limits = step.groups, step.group_limits
        cdef Py_ssize_t widest = 0, longest = 0, total = 0, row, ends
        cdef Rules own
        for row in range(self.nodes.shape[0]):
            own = rules[self.prompts[row]]
            own.walker.check(self.nodes[row])
            widest = max(widest, own.walker.most_moves(self.nodes[row], own.eos.shape[0]))
        for row in range(self.limits.shape[0]):
            longest = max(longest, self.limits[row, 0], self.limits[row, 1])
            total += self.limits[row, 0] + self.limits[row, 1]
        is_capped = self.groups is not None
        self.shortlist = np.empty((total * (1 + is_capped) + 1, FIELDS))
        self.is_broken = np.zeros(len(rules), np.uint8)
        for ends in range(2):
            self.pool_heaps[ends] = self.heap(longest)
            if is_capped:
                self.group_heaps[ends], self.within_cap[ends] = self.heap(longest), self.heap(longest)
        self.move_logprobs = <double*>self.allocate((4 * 8 + 2 * 4 + 1) * widest)  # All seven.
        self.move_chances = self.move_logprobs + widest
        self.move_merits = self.move_chances + widest
        self.move_bonuses = self.move_merits + widest
        self.moves.tokens = <int32_t*>(self.move_bonuses + widest)
        self.moves.targets = self.moves.tokens + widest
        self.moves.kinds = <uint8_t*>(self.moves.targets + widest)

    cdef void* allocate(self, Py_ssize_t size) except NULL:
        """Bytes that live as long as the ranker."""
        cdef double[::1] buffer = np.empty(size // 8 + 1)
        self.buffers.append(buffer)
        return &buffer[0]

    cdef Heap heap(self, Py_ssize_t capacity) except *:
        cdef Ranked* ranked = <Ranked*>self.allocate(capacity * (sizeof(Ranked) + sizeof(Entry)))
        return Heap(ranked, <Entry*>(ranked + capacity), 0, 0)

    def add_logits(self, const float[:, :] logits not None, const float[::1] totals not None,
                   const int32_t[::1] columns):
        """Rank the next rows. A move's log-probability is its logit less its row's total."""
        cdef Py_ssize_t known = logits.shape[1] if columns is None else columns.shape[0]
        cdef Py_ssize_t row, at, count
        cdef const float* values
        cdef const int32_t* column_of = NULL
        cdef int32_t token
        cdef Rules rules
        cdef Cutoff cutoff
        if not totals.shape[0] == logits.shape[0] <= self.nodes.shape[0] - self.row:
            raise ValueError("the logits do not fit the rows that are left")
        if logits.shape[1] > 1 and logits.strides[1] != sizeof(float):
            raise ValueError("a row of logits must be packed")
        if columns is not None:
            column_of = &columns[0]
        for row in range(logits.shape[0]):
            rules, values = self.start_row(), &logits[row, 0]
            cutoff = Cutoff(values, column_of, self.lowest_useful(rules, totals[row]))
            if rules.highest_token >= known:  # Only an item that a filter hides may hold it.
                cutoff.logits = NULL
            count = self.list_moves(rules, cutoff)
            for at in range(count):
                token = self.moves.tokens[at]
                if token >= known:
                    raise ValueError(f"there is no logit for token {token}")
                self.move_logprobs[at] = <float>(
                    values[column_of[token] if column_of else token] - totals[row]
                )
            self.rank_row(rules, count)

    def add_scores(self, const double[::1] scores not None):
        """Rank all rows, given a log-probability for each move that `Walk.moves` lists."""
        cdef Py_ssize_t first = 0, at, count
        cdef Rules rules
        while self.row < self.nodes.shape[0]:
            rules = self.start_row()
            count = self.list_moves(rules, Cutoff(NULL, NULL, 0))
            if first + count > scores.shape[0]:
                raise ValueError("each move needs its score")
            for at in range(count):
                self.move_logprobs[at] = scores[first + at]
            self.rank_row(rules, count)
            first += count

    def layout(self, Py_ssize_t first_row, Py_ssize_t end_row):
        """What a device must know to score the moves of these rows.

        Returns int64 [4, rows]: each one's first child, its numbers of ends and of children, and
        whether its softmax is over those. Then bool [places]: which are unusual. Then whether the
        best few moves by log-probability and bonus would be too few to decide on.
        """
        if not 0 <= first_row <= end_row <= self.nodes.shape[0]:
            raise ValueError("there are no such rows")
        cdef int64_t[:, ::1] table = np.empty((4, end_row - first_row), np.int64)
        cdef Py_ssize_t row, node, first, end, at = 0
        cdef bint needs_all = False
        cdef Rules rules
        cdef Walker walker
        for row in range(end_row - first_row):
            rules, node = self.rules[self.prompts[first_row + row]], self.nodes[first_row + row]
            table[1, row] = rules.eos.shape[0] if rules.walker.may_end(node) else 0
            table[2, row], table[3, row] = rules.walker.fan_out(node), rules.over_allowed
            table[0, row] = rules.walker.offsets[node] if table[2, row] else 0
            at += table[1, row] + table[2, row]
        cdef uint8_t[::1] marks = np.zeros(at + 1, np.uint8)
        at = 0
        for row in range(first_row, end_row):
            rules, first = self.rules[self.prompts[row]], table[0, row - first_row]
            walker, end = rules.walker, first + table[2, row - first_row]
            for _ in range(table[1, row - first_row]):
                marks[at], at = True, at + 1
            if mark_listed(&walker.changed[0], walker.changed.shape[0], first, end, &marks[at]):
                needs_all |= rules.over_allowed
            if rules.bonuses is not None:
                mark_listed(rules.bonuses.top.nodes, rules.bonuses.top.count, first, end, &marks[at])
                mark_listed(
                    rules.bonuses.shared.nodes, rules.bonuses.shared.count, first, end, &marks[at]
                )
            needs_all |= rules.samples or self.has_both_kinds(rules, row)
            needs_all |= self.groups is not None and self.group_limits[self.groups[row], 0] > 0
            at += end - first
        return np.asarray(table), np.asarray(marks)[:at], needs_all

    def add_places(self, const int64_t[::1] starts not None, const int64_t[::1] places not None,
                   const double[::1] scores not None, bint are_picked):
        """Rank the next rows, whose first places are `starts`, given the scores at sorted `places`.

        If those `are_picked`, the others cannot win, and any softmax has been taken.
        """
        if places.shape[0] != scores.shape[0] or starts.shape[0] > self.nodes.shape[0] - self.row:
            raise ValueError("the scores do not fit the rows that are left")
        cdef Py_ssize_t row, node, ends, first = 0, end = 0, at, count
        cdef int32_t token
        cdef float lowest
        cdef Rules rules
        for row in range(starts.shape[0]):
            rules, node, first = self.start_row(), self.nodes[self.row], end
            if rules.highest_token >= self.by_token.shape[0]:
                self.by_token = np.empty(rules.highest_token + 1)
                self.is_listed = np.zeros(rules.highest_token + 1, np.float32)
            ends = rules.eos.shape[0] if rules.walker.may_end(node) else 0
            count, lowest = ends + rules.walker.fan_out(node), self.lowest_useful(rules, 0)
            while end < places.shape[0] and 0 <= places[end] - starts[row] < count:
                token = token_at(rules, node, ends, places[end] - starts[row])
                self.by_token[token], self.is_listed[token] = scores[end], not scores[end] < lowest
                end += 1
            count = self.list_moves(rules, Cutoff(&self.is_listed[0], NULL, 1)) if first < end else 0
            for at in range(count):
                self.move_logprobs[at] = self.by_token[self.moves.tokens[at]]
            self.rank_row(rules, count, are_picked)
            for at in range(first, end):
                self.is_listed[token_at(rules, node, ends, places[at] - starts[row])] = 0

    def finish(self):
        """float64 [fields, moves], the shortlist, and bool [prompts], which had a NaN."""
        if self.row < self.nodes.shape[0]:
            raise ValueError("some rows have no scores")
        self.close_group()
        self.close_pool()
        return np.asarray(self.shortlist)[: self.written].T, np.asarray(self.is_broken).view(bool)

    cdef Rules start_row(self):
        """Close the group and the pool that have ended, and open the next."""
        cdef Py_ssize_t row = self.row, ends
        cdef bint is_new_pool = row == 0 or self.pools[row] != self.pools[row - 1]
        if self.groups is not None and (is_new_pool or self.groups[row] != self.groups[row - 1]):
            self.close_group()
            for ends in range(2):
                self.group_heaps[ends].limit = min(
                    self.group_limits[self.groups[row], ends], self.limits[self.pools[row], ends]
                )
        if is_new_pool:
            self.close_pool()
            for ends in range(2):
                self.pool_heaps[ends].limit = self.limits[self.pools[row], ends]
                self.within_cap[ends].limit = self.pool_heaps[ends].limit
        return self.rules[self.prompts[row]]

    cdef void close_group(self) noexcept:
        cdef Py_ssize_t ends, at
        cdef Heap* group
        for ends in range(2):
            group = &self.group_heaps[ends]
            for at in range(group.size):
                group.entries[group.ranked[at].slot].within_cap = 1
                offer(&self.within_cap[ends], group.ranked[at], &group.entries[group.ranked[at].slot])
            group.size = 0

    cdef void close_pool(self) noexcept:
        cdef Py_ssize_t number, at
        cdef Heap* heap
        for number in range(4):
            heap = &self.pool_heaps[number] if number < 2 else &self.within_cap[number - 2]
            for at in range(heap.size):
                (<Entry*>&self.shortlist[self.written + at, 0])[0] = heap.entries[at]
            self.written, heap.size = self.written + heap.size, 0

    cdef bint has_both_kinds(self, Rules rules, Py_ssize_t row) noexcept:
        """Whether some of the row's children may end an item while others lead on."""
        is_deep_enough = rules.shortest <= self.depths[row] + 1
        return is_deep_enough and self.tokens_left[row] > 1 and not rules.eos.shape[0]

    cdef float lowest_useful(self, Rules rules, float total) noexcept:
        """A logit below this cannot make the shortlist. It lets the walk skip most children."""
        cdef Py_ssize_t row = self.row
        if rules.over_allowed or rules.samples:  # Every child enters the softmax.
            return -INFINITY
        cdef Heap* heaps = &self.within_cap[0] if self.group_heaps[0].limit else &self.pool_heaps[0]
        cdef double bar = bar_of(&heaps[self.tokens_left[row] <= 1])
        if self.has_both_kinds(rules, row):
            bar = min(bar, bar_of(&heaps[1]))
        cdef double best = self.logprobs[row] + self.bonuses[row]
        # The margin covers the rounding of float32.
        return bar - best + total - 1e-5 * (1 + fabs(bar) + fabs(best) + fabs(total))

    cdef Py_ssize_t list_moves(self, Rules rules, Cutoff cutoff) noexcept:
        cdef Py_ssize_t node = self.nodes[self.row], left = self.tokens_left[self.row]
        return rules.walker.list_moves(node, left, rules.eos, rules.over_allowed, cutoff, self.moves)

    cdef void rank_row(self, Rules rules, Py_ssize_t count, bint has_softmax=False) noexcept:
        """Offer the row's moves to the heaps. `move_logprobs` has their scores."""
        cdef Py_ssize_t row = self.row, at
        cdef double* logprobs = self.move_logprobs
        cdef uint8_t* kinds = self.moves.kinds
        for at in range(count):
            if not logprobs[at] < INFINITY:
                self.is_broken[self.prompts[row]], logprobs[at] = True, -INFINITY
        if rules.over_allowed and not has_softmax:
            log_softmax(logprobs, kinds, count, FINISHES_TWIN)
        self.keep_the_best_eos(count)
        if rules.samples:
            self.draw(rules, count)
        if rules.bonuses is not None:
            rules.bonuses.look_up(self.moves, count, rules.eos.shape[0] > 0, self.move_bonuses)

        cdef Entry entry
        cdef Ranked ranked
        cdef bint ends, is_capped = self.group_heaps[0].limit > 0
        for at in range(count):
            entry.merit = self.move_merits[at] if rules.samples else self.logprobs[row] + logprobs[at]
            entry.bonus = 0 if rules.bonuses is None else self.move_bonuses[at]
            ranked.value, ends = entry.merit + entry.bonus, kinds[at] != GOES_ON
            if kinds[at] == UNUSABLE or ranked.value < bar_of(
                &self.within_cap[ends] if is_capped else &self.pool_heaps[ends]
            ):
                continue
            ranked.order = row << 32 | self.moves.targets[at]
            entry.row, entry.token, entry.target = row, self.moves.tokens[at], self.moves.targets[at]
            entry.ends, entry.within_cap, entry.logprob = ends, 0, logprobs[at]
            entry.chance = self.move_chances[at] if rules.samples else entry.merit
            offer(&self.pool_heaps[ends], ranked, &entry)
            if is_capped:
                offer(&self.group_heaps[ends], ranked, &entry)
        self.row += 1

    cdef void keep_the_best_eos(self, Py_ssize_t count) noexcept:
        """Several EOS ids end the same item. All but the likeliest are marked as unusable."""
        cdef Py_ssize_t best = 0, at = 1
        while at < count and self.moves.kinds[at] == IS_EOS:
            if max(self.move_logprobs[at], FLOOR) > max(self.move_logprobs[best], FLOOR):
                self.moves.kinds[best], best = UNUSABLE, at
            else:
                self.moves.kinds[at] = UNUSABLE
            at += 1

    cdef void draw(self, Rules rules, Py_ssize_t count) noexcept:
        """Give each move its chance, and a Gumbel key such that the row's best equals its beam's.

        The top keys are then a sample of whole items without replacement (Kool, van Hoof and
        Welling, "Stochastic Beams and Where to Find Them", 2019).
        """
        cdef double* chances = self.move_chances
        cdef double* keys = self.move_merits
        cdef uint8_t* kinds = self.moves.kinds
        cdef double largest = -INFINITY, rest, own = -self.merits[self.row]
        cdef Py_ssize_t at
        cdef uint64_t move
        for at in range(count):
            chances[at] = self.move_logprobs[at] / rules.temperature
        log_softmax(chances, kinds, count, UNUSABLE)
        for at in range(count):
            # The noise goes by the move's target. EOS and a twin share theirs with a move onward.
            move = 2 * <uint64_t>self.moves.targets[at] + (kinds[at] in (IS_EOS, FINISHES_TWIN))
            chances[at] += self.chances[self.row]
            keys[at] = chances[at] + gumbel_noise(rules.seed, move)
            if kinds[at] != UNUSABLE:
                largest = max(largest, keys[at])
        for at in range(count):
            rest = log(-expm1(min(keys[at] - largest, 0))) - keys[at]
            keys[at] = -(max(own, rest) + log1p(exp(-fabs(own - rest))))
