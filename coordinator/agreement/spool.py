"""A file's requests in a temporary file, from which the phases read the rows that they want."""

import bisect
import marshal
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from ...protocol.errors import DuoscoreError, StartupError
from ...protocol.images import has_images
from ...protocol.requests import QuestionRequest, Validator
from ...protocol.settings import Limits
from ..api.calls import encode
from ..tables import Row
from ..tables.swap import Swapped
from .certify import Ints

Json = dict[str, Any]

# Those that ask for the reference's answers, or leave the models to us.
KINDS = (None, "concurrent", "serial", "sequential", "cascade")


class Spool:
    """Holds the rows that ask the same questions as the first. Without a student, their wording may differ."""

    def __init__(self, rows: Iterable[Row], limits: Limits, for_student: bool, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._validator, self._shared = Validator(limits), dict[str, Any]()
        self.numbers, self._ends, hashes, digest = array("q"), array("q", [0]), array("q"), blake2b(digest_size=16)
        for row in rows:
            if row.error or not row.fields or not self._fits(row.number, row.fields, for_student):
                continue
            requests = [row.fields, row.swapped.fields] if row.swapped else [row.fields]
            self.swap = row.swapped and row.swapped.swap
            data = marshal.dumps([self._packed(each) for each in requests], 2)
            self.numbers.append(row.number)
            self._ends.append(self._ends[-1] + self._file.write(data))
            hashes.append(hash(data))
            digest.update(data)
        if not self.numbers:
            raise StartupError("--agreement needs rows that ask questions, and the input has no valid one")
        self._file.flush()
        digest.update(marshal.dumps([self._shared, self.numbers.tobytes()], 2))
        self.digest = digest.hexdigest()
        _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
        # For each row, the first with the same request.
        self.first = firsts[groups]

    def _fits(self, number: int, fields: Json, for_student: bool) -> bool:
        if fields.get("_kind") not in KINDS or "state" not in fields:
            return False
        if for_student and has_images(fields):
            raise StartupError(f"--student reads only text, and line {number} has images; use --drafter in its place")
        try:
            request = self._validator.validate(fields)
        except DuoscoreError:
            return False  # The reference says what is wrong with it.
        if self._shared and _same(fields["questions"], self._shared["questions"]):
            return True
        assert isinstance(request, QuestionRequest)
        form = [(name, each.type, each.options) for name, each in request.questions.items()]
        if not self._shared:
            self._shared, self._form, self.questions = fields, form, request.questions
        elif for_student:
            raise StartupError(
                f"--student learns one set of questions, and line {number} asks others than line {self.numbers[0]}; "
                "move what differs into the state, or use --drafter in its place"
            )
        return form == self._form

    def _packed(self, fields: Json) -> Json:
        """`...` stands for the first row's value, which may be a long list of questions."""
        return {
            name: ... if name != "state" and _same(value, self._shared.get(name, ...)) else value
            for name, value in fields.items()
            if name not in ("id", "gold")
        }

    def place(self, row: Row) -> int | None:
        """The row's index in the spool, if it is there."""
        place = bisect.bisect_left(self.numbers, row.number)
        return place if place < len(self.numbers) and self.numbers[place] == row.number else None

    def requests(self, place: int) -> list[Json]:
        """The row's request and, under `--swap`, its swapped one."""
        start, end = self._ends[place], self._ends[place + 1]
        packed = marshal.loads(os.pread(self._file.fileno(), end - start, start))
        return [{name: self._shared[name] if x is ... else x for name, x in each.items()} for each in packed]

    def rows(self, places: Ints) -> Iterator[Row]:
        for place in places.tolist():
            fields, *other = self.requests(place)
            swapped = Swapped(other[0], self.swap) if self.swap else None
            yield Row(self.numbers[place], encode(fields), fields=fields, swapped=swapped)

    def close(self) -> None:
        self._file.close()


def _same(one: Any, other: Any) -> bool:
    """Unlike `==`, it tells one order of options from another."""
    return one is other or (one == other and marshal.dumps(one, 2) == marshal.dumps(other, 2))
