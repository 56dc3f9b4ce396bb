"""Turns scheduled chunks into a step's arrays, copying only the pages that are new to a table."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpu_worker.engine.backends.step_input import Int32s, StepInput, starts_of
from gpu_worker.engine.core.sequence import Chunk, Sequence
from gpu_worker.engine.core.states import StateAllocator
from gpu_worker.engine.sampling.slot_table import SlotTable


class StepBuilder:
    def __init__(self, max_sequences: int, num_groups: int, page_size: int) -> None:
        self._page_size = page_size
        self._slots = SlotTable(max_sequences)
        self._tables = np.zeros((num_groups, max_sequences, 0), np.int32)
        self._num_copied = np.zeros(max_sequences, np.int32)

    def build(
        self,
        chunks: list[Chunk],
        in_flight: Mapping[Sequence, int],
        states: StateAllocator | None = None,
    ) -> StepInput:
        """`in_flight` gives the row of each sequence whose next token is still being sampled."""
        ends = np.array([chunk.end for chunk in chunks], np.int32)
        lengths = ends - np.array([chunk.start for chunk in chunks], np.int32)
        # The leading chunks of one token each need no more than that token.
        longer = (lengths > 1).nonzero()[0]
        decodes = int(longer[0]) if len(longer) else len(chunks)
        token_ids = [
            tokens[c.start]
            if c.start < len(tokens := c.sequence.tokens)
            else ~in_flight[c.sequence]
            for c in chunks[:decodes]
        ]
        sampled_rows = [row for row, c in enumerate(chunks[:decodes]) if c.samples or c.scored]
        for chunk in chunks[decodes:]:
            sampled_rows += (len(token_ids) + position - chunk.start for position in chunk.scored)
            token_ids += chunk.sequence.tokens[chunk.start : chunk.end]
            is_pending = chunk.ends_pending
            token_ids += (~in_flight[chunk.sequence],) if is_pending else chunk.speculative_tokens
            sampled_rows += range(len(token_ids) - chunk.num_samples, len(token_ids))
        ids, sampled = np.array(token_ids, np.int32), np.array(sampled_rows, np.int32)
        step = StepInput(ids, starts_of(lengths), ends, *self._page_tables(chunks, ends), sampled)
        if states:
            slots = np.array([chunk.sequence.pages.state for chunk in chunks], np.int32)
            step = replace(step, state_slots=slots, state_copies=states.take_copies())
        return step

    def _page_tables(self, chunks: list[Chunk], ends: Int32s) -> tuple[Int32s, Int32s]:
        pages = [chunk.sequence.pages for chunk in chunks]
        slots, new = self._slots.assign(pages)
        self._num_copied[slots[new]] = 0
        copied, needed = self._num_copied[slots], -(-ends // self._page_size)
        if (longest := int(needed.max())) > self._tables.shape[2]:
            self._widen(2 * longest)
        if len(grown := (needed > copied).nonzero()[0]):
            changes = np.column_stack([grown, slots[grown], copied[grown], needed[grown]])
            for index, slot, first, end in changes.tolist():
                self._tables[:, slot, first:end] = [each[first:end] for each in pages[index].tables]
            self._num_copied[slots[grown]] = needed[grown]
        # The step's tables are not padded, so one long sequence costs the others nothing.
        (groups, _, width), starts = self._tables.shape, starts_of(needed)
        entries = (slots * width - starts[:-1]).repeat(needed)
        entries += np.arange(len(entries))
        return self._tables.reshape(groups, -1).take(entries, axis=1), starts

    def _widen(self, width: int) -> None:
        old, self._tables = self._tables, np.zeros((*self._tables.shape[:2], width), np.int32)
        self._tables[..., : old.shape[2]] = old
