"""A nest's body as LLVM IR. Nothing but names and numbers that are made here reaches the text.

The row is cut into *strips*. A strip is computed in *phases*, each of which is a loop over vectors
followed by calls of NumPy's loops, and what a later phase needs waits in a slot of scratch memory.
No optimiser runs on the IR, and its arithmetic is constrained, so each operation is done as it is
written and raises the flags that it should.

The function takes the table, the arrays, the scratch memory, each term's flags, and a number of
strips to skip. It returns -1, or if it meets a flag that counts, how many strips it has committed.
The *careful* form has a phase for each term, and so finds out whose flags they were.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from pdev_core.fusion import arithmetic, loops
from pdev_core.fusion.arithmetic import Text, in_memory, vector
from pdev_core.fusion.loops import FIXED, OUTER_LOOPS, PACKED, Body, Term

# The table has the loops' lengths, these four, the accesses, and then NumPy's loop for each term.
STRIP, PITCH, MASK, READER = range(OUTER_LOOPS + 1, OUTER_LOOPS + 5)
_ACCESSES, _ACCESS = READER + 1, OUTER_LOOPS + 3  # Each has its array, its offset and its strides.
_LANES = 8  # NumPy sums a short row of floats in so many lanes, which it joins in pairs.
_MOST_UNROLLED = 4  # In vectors of a short row.
_CALLS = (loops.CALL, loops.ROW)
_COMMITS = (loops.OVERWRITE, loops.ACCUMULATE, loops.FEED)


class _Function(Text):
    def __init__(self, body: Body, is_careful: bool) -> None:
        super().__init__()
        self._body, self._terms, self._is_careful = body, body.terms, is_careful
        self._fields: dict[int, str] = {}
        self._head: list[str] = []
        self._varies: list[bool] = []
        for term in body.terms:
            moves = term.kind == loops.LOAD and body.moves[term.access] != FIXED
            follows = any(self._varies[x] for x in term.operands)
            self._varies.append(moves or (follows and term.kind != loops.ROW))
        self._phases = self._assign_phases()
        self._scalars: dict[int, str] = {}
        self._slots: dict[int, str] = {}
        self._rows: list[str] = []  # Where each access is at the start of the strip.
        self._count = ""  # The length of the strip.
        self._write()

    def _assign_phases(self) -> list[int]:
        """A call is made as early as it can be. What varies is computed as late, to save slots."""
        terms, phases = self._terms, [0] * len(self._terms)
        if self._is_careful:
            return list(range(len(terms)))
        for place, term in enumerate(terms):
            ready = [phases[x] + (terms[x].kind in _CALLS) for x in term.operands]
            phases[place] = max(ready, default=0)
        latest = [max(phases)] * len(terms)
        for place, term in reversed(list(enumerate(terms))):
            if term.kind not in _CALLS and (self._varies[place] or term.access >= 0):
                phases[place] = latest[place] if term.kind != loops.LOAD else 0
            for x in term.operands:
                latest[x] = min(latest[x], phases[place])
        return phases

    # Control and memory

    def _field(self, place: int) -> str:
        if place not in self._fields:
            name = self._fields[place] = f"%field{place}"
            self._head.append(f"{name}.at = getelementptr i64, ptr %table, i64 {place}")
            self._head.append(f"{name} = load i64, ptr {name}.at")
        return self._fields[place]

    def _stride(self, access: int, loop: int) -> str:
        return self._field(_ACCESSES + access * _ACCESS + 2 + loop)

    def _moved(self, pointer: str, count: str, stride: object) -> str:
        return self.at(pointer, self.let(f"mul i64 {count}, {stride}"))

    def _slot(self, place: int) -> str:
        if place not in self._slots:
            name = self._slots[place] = f"%slot{place}"
            self._head.append(f"{name}.at = mul i64 {self._field(PITCH)}, {len(self._slots) - 1}")
            self._head.append(f"{name} = getelementptr i8, ptr %scratch, i64 {name}.at")
        return self._slots[place]

    def _element(self, access: int, at: str, dtype: str) -> tuple[str, str | None]:
        """Its address, and the stride that follows unless the elements are packed."""
        if self._body.moves[access] == PACKED:
            return self._in_slot(self._rows[access], at, dtype), None
        stride = self._stride(access, OUTER_LOOPS)
        return self._moved(self._rows[access], at, stride), stride

    def _in_slot(self, slot: str, at: str, dtype: str) -> str:
        return self.at(slot, at, in_memory(dtype))

    def _note_flags(self, target: str) -> None:
        self.merge_flags(self.let("call i32 %reader()"), target)

    def _own_flags(self, place: int) -> str:
        return self.at("%flags", place, "i32")

    def _stop_at_flags(self, done: str) -> None:
        self._note_flags("%raised")
        raised = self.let(f"zext i32 {self.let('load i32, ptr %raised')} to i64")
        counted = self.let(f"and i64 {raised}, {self._field(MASK)}")
        with self.when(self.let(f"icmp ne i64 {counted}, 0")):
            self.give_back(done)

    # The nest

    def _write(self) -> None:
        self.do(f"%reader = inttoptr i64 {self._field(READER)} to ptr")
        self.let("call i32 %reader()")
        starts = []
        for access in range(len(self._body.moves)):
            which, offset = (self._field(_ACCESSES + access * _ACCESS + i) for i in (0, 1))
            array = self.let(f"load ptr, ptr {self._in_slot('%arrays', which, 'i8')}")
            # An array's first field, after Python's header, is the address of its data.
            data = self.let(f"load ptr, ptr {self._moved(array, '1', object.__basicsize__)}")
            starts.append(self._moved(data, "1", offset))
        self._write_loops(starts, 0)
        if not self._is_careful:
            self._stop_at_flags("0")
        self.do("ret i64 -1")

    def _write_loops(self, starts: list[str], depth: int) -> None:
        if depth < OUTER_LOOPS:
            with self.loop(self._field(depth)) as i:
                self._write_loops(self._advanced(starts, i, depth), depth + 1)
        elif self._body.row:
            self._write_strip(starts, str(self._body.row))
        else:
            # The last strip takes in what is left over, so that none is shorter than a vector.
            length, strip = self._field(depth), self._field(STRIP)
            stop = self.let(f"add i64 {self.let(f'sub i64 {length}, {strip}')}, 1")
            with self.loop(stop, strip) as i:
                is_last = self.let(f"icmp sge i64 {self.let(f'add i64 {i}, {strip}')}, {stop}")
                left = self.let(f"sub i64 {length}, {i}")
                count = self.let(f"select i1 {is_last}, i64 {left}, i64 {strip}")
                self._write_strip(self._advanced(starts, i, depth), count)

    def _advanced(self, starts: list[str], count: str, depth: int) -> list[str]:
        return [self._moved(x, count, self._stride(a, depth)) for a, x in enumerate(starts)]

    def _write_strip(self, rows: list[str], count: str) -> None:
        self._rows, self._count = rows, count
        done = self.let("load i64, ptr %done")
        self.do(f"store i64 {self.let(f'add i64 {done}, 1')}, ptr %done")
        with self.when(self.let(f"icmp sge i64 {done}, %skip") if self._is_careful else "true"):
            self._write_terms(done)

    def _write_terms(self, done: str) -> None:
        terms, phases = self._terms, self._phases
        for phase in range(max(phases) + 1):
            own = [place for place in range(len(terms)) if phases[place] == phase]
            self._write_phase(own)
            if self._is_careful:
                self._note_flags(self._own_flags(phase))
        commits = [place for place, term in enumerate(terms) if term.kind in _COMMITS]
        if not self._is_careful and any(terms[x].kind == loops.OVERWRITE for x in commits):
            self._stop_at_flags(done)
        folds = [x for x in commits if self._is_fold(terms[x]) and not self._is_careful]
        for some in [folds] * bool(folds) + [[x] for x in commits if x not in folds]:
            term = terms[some[0]]
            if self._is_fold(term):
                self._write_folds(some)
            elif term.kind == loops.FEED:
                self._write_feed(some[0], term)
            else:
                self._write_commit(term)
            if self._is_careful:
                self._note_flags(self._own_flags(some[0]))

    # Phases

    def _lies_in_a_row(self, place: int) -> bool:
        """Whether a call can read it where it is. An overwritten input may change meanwhile."""
        term = self._terms[place]
        is_kept = all(other.kind != loops.OVERWRITE for other in self._terms)
        return term.kind == loops.LOAD and self._body.moves[term.access] == PACKED and is_kept

    def _pointer(self, place: int) -> str:
        """To a row of the term's values."""
        is_there = self._lies_in_a_row(place)
        return self._rows[self._terms[place].access] if is_there else self._slot(place)

    def _write_phase(self, own: list[int]) -> None:
        terms, varies = self._terms, self._varies
        plain = [x for x in own if terms[x].kind not in _CALLS + _COMMITS]
        by_vector = [x for x in plain if varies[x] and terms[x].kind != loops.LOAD]
        for place in [x for x in plain if not varies[x]]:
            if terms[place].kind == loops.STORE and self._body.moves[terms[place].access] != FIXED:
                by_vector.append(place)
            else:
                self._scalars[place] = self._compute(place, "0", 1, self._scalars)
        # What later phases need, and what this one's calls and commits read, goes to slots.
        saved = {x for other, term in enumerate(terms) if other not in plain for x in term.operands}
        saved &= {*by_vector}
        for place in [x for x in own if x not in plain]:
            term = terms[place]
            is_by_row = term.kind != loops.CALL or varies[place]
            for x, is_scalar in itertools.zip_longest(term.operands, term.scalars):
                is_saved = varies[x] and terms[x].kind != loops.LOAD
                if is_by_row and not (is_scalar or is_saved or self._lies_in_a_row(x)):
                    saved.add(x)
        if by_vector or saved:
            self._write_vectors(by_vector, sorted(saved))
        for place in [x for x in own if terms[x].kind in _CALLS]:
            self._write_call(place, terms[place])

    def _vectors(self) -> Iterator[str]:
        """Where each vector of the strip starts, inside any loop that is needed.

        The last overlaps the one before, which is harmless, since no input changes in a phase.
        """
        row, width = self._body.row, self._body.width
        if 0 < row <= _MOST_UNROLLED * width:
            yield from (str(min(at, row - width)) for at in range(0, row, width))
            return
        last = self.let(f"sub i64 {self._count}, {width}")
        with self.loop(self._count, width) as counter:
            is_inside = self.let(f"icmp slt i64 {counter}, {last}")
            yield self.let(f"select i1 {is_inside}, i64 {counter}, i64 {last}")

    def _write_vectors(self, computed: list[int], saved: list[int]) -> None:
        terms, width = self._terms, self._body.width
        needed = sorted({*saved, *(x for place in computed for x in terms[place].operands)})
        fixed = {
            x: self.splat(self._scalars[x], terms[x].dtype, width)
            for x in needed
            if not self._varies[x]
        }
        for at in self._vectors():
            values = dict(fixed)
            for place in sorted({*needed, *computed} - fixed.keys()):
                dtype = terms[place].dtype
                if place in computed or terms[place].kind == loops.LOAD:
                    values[place] = self._compute(place, at, width, values)
                else:
                    slot = self._in_slot(self._slot(place), at, dtype)
                    values[place] = self.load(slot, dtype, width)
            for x in saved:
                slot = self._in_slot(self._slot(x), at, terms[x].dtype)
                self.store(values[x], slot, terms[x].dtype, width)

    def _compute(self, place: int, at: str, width: int, values: dict[int, str]) -> str:
        term = self._terms[place]
        operands = [values[x] for x in term.operands]
        if term.access >= 0:
            address, stride = self._element(term.access, at, term.dtype)
            if term.kind == loops.LOAD:
                return self.load(address, term.dtype, width, stride)
            self.store(operands[0], address, term.dtype, width, stride)
            return ""
        given = self._terms[term.operands[-1]].dtype
        if term.kind == loops.CONVERT:
            return arithmetic.convert(self, operands[0], given, term.dtype, width)
        if term.kind == loops.SELECT:
            return self.select(*operands, kind=vector(term.dtype, width), width=width)
        return arithmetic.apply(self, term.name, operands, given, width)

    # NumPy's loops

    def _call_loop(self, place: int, count: str, *arguments: tuple[str, object]) -> None:
        """Each argument is an address and a stride."""
        for i, (address, stride) in enumerate(arguments):
            self.do(f"store ptr {address}, ptr {self._in_slot('%addresses', str(i), 'i8')}")
            self.do(f"store i64 {stride}, ptr {self._in_slot('%strides', str(i), 'i8')}")
        self.do(f"store i64 {count}, ptr %count")
        first = _ACCESSES + len(self._body.moves) * _ACCESS + 2 * place
        loop, data = (self.let(f"inttoptr i64 {self._field(first + i)} to ptr") for i in (0, 1))
        may_clear = self._terms[place].name != "add" or self._terms[place].kind == loops.CALL
        if may_clear:  # NumPy's loops clear the flags that they raise by accident, and ours too.
            self._note_flags("%raised")
        self.do(f"call void {loop}(ptr %addresses, ptr %count, ptr %strides, ptr {data})")
        if may_clear:
            self._note_flags(self._own_flags(place))

    def _write_call(self, place: int, term: Term) -> None:
        if term.kind == loops.ROW and self._body.row and (term.name, term.dtype[0]) == ("add", "f"):
            self._scalars[place] = self._short_sum(self._pointer(term.operands[0]), term.dtype)
            return
        result, size = self._slot(place), int(term.dtype[1:])
        if term.kind == loops.ROW:
            row, count = self._pointer(term.operands[0]), self._count
            first = arithmetic.IDENTITIES.get(term.name)
            if first is None:  # NumPy starts from the first element.
                first, count = self.load(row, term.dtype, 1), self.let(f"sub i64 {count}, 1")
                row = self._moved(row, "1", size)
            self.store(first, result, term.dtype, 1)
            self._call_loop(place, count, (result, 0), (row, size), (result, 0))
        else:
            arguments: list[tuple[str, object]] = []
            for x, is_scalar in zip(term.operands, term.scalars):
                if is_scalar or not self._varies[place]:
                    self.store(self._scalars[x], self._slot(x), self._terms[x].dtype, 1)
                arguments.append((self._pointer(x), 0 if is_scalar else self._terms[x].dtype[1:]))
            count = self._count if self._varies[place] else "1"
            self._call_loop(place, count, *arguments, (result, size))
        if not self._varies[place]:
            self._scalars[place] = self.load(result, term.dtype, 1)

    def _short_sum(self, row: str, dtype: str) -> str:
        """It adds in NumPy's order, for a row so short that the call would cost more."""

        def total(values: list[str], width: int = 1) -> str:
            return functools.reduce(
                lambda *x: arithmetic.apply(self, "add", x, dtype, width), values
            )

        def loaded(start: int, stop: int, width: int) -> list[str]:
            places = [self._in_slot(row, str(at), dtype) for at in range(start, stop, width)]
            return [self.load(place, dtype, width) for place in places]

        length, sums = self._body.row, []
        if whole := length - length % _LANES:
            lanes, kind = total(loaded(0, whole, _LANES), _LANES), vector(dtype, _LANES)
            sums = [self.let(f"extractelement {kind} {lanes}, i32 {i}") for i in range(_LANES)]
        while len(sums) > 1:
            sums = [total(sums[i : i + 2]) for i in range(0, len(sums), 2)]
        return total([*sums, *loaded(whole, length, 1), arithmetic.IDENTITIES["add"]])

    # Commits, which must happen once for each element

    def _is_fold(self, term: Term) -> bool:
        return term.kind == loops.ACCUMULATE and self._body.moves[term.access] == FIXED

    def _write_commit(self, term: Term) -> None:
        dtype, width, row = term.dtype, self._body.width, self._pointer(term.operands[0])
        whole = self.let(f"and i64 {self._count}, {-width}")
        for start, stop, step in [("0", whole, width), (whole, self._count, 1)]:
            with self.loop(stop, step, start) as at:
                value = self.load(self._in_slot(row, at, dtype), dtype, step)
                address, stride = self._element(term.access, at, dtype)
                if term.kind == loops.ACCUMULATE:
                    so_far = self.load(address, dtype, step, stride)
                    value = arithmetic.apply(self, term.name, [so_far, value], dtype, step)
                self.store(value, address, dtype, step, stride)

    def _write_folds(self, places: list[int]) -> None:
        """Sums that take one element at a time. In one loop, each hides the others' latency."""
        terms = [self._terms[place] for place in places]
        firsts = [self.load(self._rows[term.access], term.dtype, 1) for term in terms]
        head, after = self.new_label(), self.new_label()
        self.enter(before := self.new_label())
        self.enter(head)
        at = self.let(f"phi i64 [0, %{before}], [%{head}.next, %{head}]")
        totals = [
            self.let(f"phi {vector(term.dtype, 1)} [{first}, %{before}], [%{head}.{i}, %{head}]")
            for i, (term, first) in enumerate(zip(terms, firsts))
        ]
        for i, (term, total) in enumerate(zip(terms, totals)):
            address = self._in_slot(self._pointer(term.operands[0]), at, term.dtype)
            operands = [total, self.load(address, term.dtype, 1)]
            result = arithmetic.apply(self, term.name, operands, term.dtype, 1)
            self.do(f"%{head}.{i} = freeze {vector(term.dtype, 1)} {result}")
        self.do(f"%{head}.next = add i64 {at}, 1")
        goes_on = self.let(f"icmp slt i64 %{head}.next, {self._count}")
        self.do(f"br i1 {goes_on}, label %{head}, label %{after}")
        self.do(f"{after}:")
        for i, term in enumerate(terms):
            self.store(f"%{head}.{i}", self._rows[term.access], term.dtype, 1)

    def _write_feed(self, place: int, term: Term) -> None:
        """The state is how many elements are pending, how many leaves are done, how many leaves a
        row has, and their lengths."""
        state, pending, leaves = self._rows[term.access : term.access + 3]
        size, row = int(term.dtype[1:]), self._pointer(term.operands[0])
        fields = [self._in_slot(state, str(i), "i8") for i in range(4)]
        held, done, period = (self.let(f"load i64, ptr {x}") for x in fields[:3])
        self.move(self._moved(pending, held, size), row, self._count, size)
        held = self.let(f"add i64 {held}, {self._count}")
        before, head, body, after = (self.new_label() for _ in range(4))
        self.enter(before)
        self.enter(head)
        used = self.let(f"phi i64 [0, %{before}], [%{head}.used, %{body}]")
        done = self.let(f"phi i64 [{done}, %{before}], [%{head}.done, %{body}]")
        at = self._in_slot(fields[3], self.let(f"urem i64 {done}, {period}"), "i8")
        length, rest = self.let(f"load i64, ptr {at}"), self.let(f"sub i64 {held}, {used}")
        first = self._moved(pending, used, size)
        self.do(
            f"br i1 {self.let(f'icmp sge i64 {rest}, {length}')}, label %{body}, label %{after}"
        )
        self.do(f"{body}:")
        leaf = self._moved(leaves, done, size)
        self._call_loop(place, length, (leaf, 0), (first, size), (leaf, 0))
        self.do(f"%{head}.used = add i64 {used}, {length}")
        self.do(f"%{head}.done = add i64 {done}, 1")
        self.lines += [f"br label %{head}", f"{after}:"]
        with self.when(self.let(f"icmp ne i64 {used}, 0")):
            self.move(pending, first, rest, size)
        self.lines += [f"store i64 {rest}, ptr {fields[0]}", f"store i64 {done}, ptr {fields[1]}"]

    def __str__(self) -> str:
        parameters = "ptr %table, ptr %arrays, ptr %scratch, ptr %flags, i64 %skip"
        locals_ = ["%addresses = alloca [4 x ptr]", "%strides = alloca [4 x i64]"]
        locals_ += ["%count = alloca i64", "%done = alloca i64", "store i64 0, ptr %done"]
        locals_ += ["%raised = alloca i32", "store i32 0, ptr %raised"]
        head = f"define i64 @nest({parameters}) nounwind strictfp {{"
        return "\n".join([head, *locals_, *self._head, *self.lines, "}", *sorted(self.declared)])


def source(body: Body, is_careful: bool) -> str:
    return str(_Function(body, is_careful))
