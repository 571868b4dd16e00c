"""Tokenized examples on disk: written as a stream, read through a memory map.

`<name>.tokens` holds every token as a little-endian uint32 whose top bit marks a target. `<name>.ends` holds, as
little-endian int64, the position after each sequence. An example is one sequence, or for DPO two. For KTO and GRPO,
`<name>.fields` has a line of JSON for each example. `image_pack.py` describes `<name>.images`.
"""

import json
from array import array
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorakeet.job import Spec
from lorakeet_trainer.data.encode import Tokens
from lorakeet_trainer.data.image_pack import ImagePack, PlacedImages
from lorakeet_trainer.data.sequence import Example, Origin, Sequence
from lorakeet_trainer.storage.store import room_in

_TARGET_BIT = 31
_FLUSH_TOKENS = 1 << 16


class TokenWriter:
    def __init__(self, folder: Path, name: str, pack: ImagePack) -> None:
        self.paths = [folder / f"{name}.tokens", folder / f"{name}.ends"]
        self._pack = pack
        self._sequences = 0
        self.image_share = 0.0  # No sequence has a larger share of its tokens in images.
        self.examples = 0
        self.tokens = 0
        self.targets = 0
        self.longest = 0
        self.most_targets = 0
        self._lengths: Counter[int] = Counter()
        self._ids = array("I")
        self._mask = bytearray()
        self._ends = array("q")
        self._fields: list[str] = []
        self._images = bytearray()

    def add(self, tokens: Tokens) -> None:
        sequences = [tokens, tokens.rejected] if tokens.rejected else [tokens]
        for sequence in sequences:
            self._ids.extend(sequence.ids)
            self._mask += sequence.mask
            self.tokens += len(sequence.ids)
            self._ends.append(self.tokens)
            for placed in sequence.images:
                self._images += self._pack.add(self._sequences, placed)
            if shown := sum(one.end - one.start for one in sequence.images):
                self.image_share = max(self.image_share, shown / len(sequence.ids))
            self._sequences += 1
        # Some models need the shorter sequence of a pair padded.
        length = len(sequences) * max(len(sequence.ids) for sequence in sequences)
        self.examples += 1
        self.longest = max(self.longest, length)
        self.most_targets = max(self.most_targets, sum(sequence.mask.count(1) for sequence in sequences))
        self._lengths[length] += 1
        if tokens.fields is not None:
            self._fields.append(json.dumps(tokens.fields, separators=(",", ":")) + "\n")
        if len(self._ids) >= _FLUSH_TOKENS:
            self.flush()

    def tokens_in_longest(self, count: int) -> int:
        """Returns the number of tokens in the `count` longest examples together."""
        total = 0
        for length, examples in sorted(self._lengths.items(), reverse=True):
            total += length * min(examples, count)
            count -= min(examples, count)
        return total

    def flush(self) -> None:
        self.targets += self._mask.count(1)
        packed = np.array(self._ids, "<u4") | (np.array(self._mask, "<u4") << _TARGET_BIT)
        contents = {
            ".tokens": packed.tobytes(),
            ".ends": np.array(self._ends, "<i8").tobytes(),
            ".fields": "".join(self._fields).encode(),
            ".images": bytes(self._images),
        }
        for suffix, content in contents.items():
            if (path := self.paths[0].with_suffix(suffix)) not in self.paths:
                if not content:
                    continue
                self.paths.append(path)
            # numpy's `tofile` would not report a disk that fills under its last block.
            with room_in(path.parent), path.open("ab") as file:
                file.write(content)
        del self._ids[:], self._mask[:], self._ends[:], self._fields[:], self._images[:]


class TokenFile:
    def __init__(self, folder: Path, name: str, spec: Spec) -> None:
        self._name = name
        self._tokens = np.memmap(folder / f"{name}.tokens", "<u4", mode="r")
        self._ends = np.memmap(folder / f"{name}.ends", "<i8", mode="r")
        self._images = PlacedImages(folder / f"{name}.images")
        self._width = 2 if spec.dpo else 1
        self._fields = None
        if spec.kto or spec.grpo:
            self._fields = np.memmap(folder / f"{name}.fields", "u1", mode="r")
            with (folder / f"{name}.fields").open("rb") as lines:
                self._lines = np.cumsum([0, *map(len, lines)])

    def __len__(self) -> int:
        return len(self._ends) // self._width

    def of_lengths(self, lengths: list[int]) -> NDArray[np.int64]:
        """Returns the positions of the examples whose first sequence has one of these numbers of tokens."""
        return np.flatnonzero(np.isin(np.diff(self._ends, prepend=0)[:: self._width], lengths))

    def __getitem__(self, index: int) -> Example:
        sequences = [self._sequence(at) for at in range(index * self._width, (index + 1) * self._width)]
        line = b"{}" if self._fields is None else self._fields[self._lines[index] : self._lines[index + 1]].tobytes()
        return Example(sequences, json.loads(line), Origin(self._name, index, len(self)))

    def _sequence(self, index: int) -> Sequence:
        packed = np.asarray(self._tokens[self._ends[index - 1] if index else 0 : self._ends[index]])
        ids = (packed & ~np.uint32(1 << _TARGET_BIT)).astype(np.int64)
        return Sequence(ids, (packed >> _TARGET_BIT).astype(bool), images=self._images.of(index))
