"""A NumPy allocator (NEP 49), as machine code, that recycles large blocks.

The page faults of fresh memory can cost as much as the kernel that fills it. Each function's first argument is the
pool: a `PyDataMem_Handler`, followed by the fields that `abi` lists. Data follows its block's address and size.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fusedflow._compiler.backends.cpu import abi
from fusedflow._compiler.backends.cpu.host import CACHE_LINE
from fusedflow._compiler.backends.cpu.words import WORD, Word, WordBuilder

_BLOCK, _SIZE = -2, -1
_HEADER = 2 * WORD
# Page alignment avoids 4K aliasing. NumPy's large arrays start 16 bytes into a page. If a result started a little
# further in, the processor, which first compares only offsets in the page, would stall each load on a recent store.
_PAGE = 4096
# There are this many size classes for each power of two, so that arrays of similar lengths share blocks.
_CLASSES = 8


@contextmanager
def _locked(code: WordBuilder, pool: Word) -> Iterator[None]:
    with code.while_loop(lambda: pool.compare_and_swap(abi.POOL_LOCK, 0, 1).eq(0)):
        code.call_c("fusedflow_yield")
    yield
    pool[abi.POOL_LOCK] = 0


def _take(code: WordBuilder, pool: Word, place: Word | int) -> Word:
    data = pool[abi.IDLE_BLOCKS + place]
    pool[abi.IDLE_COUNT] -= 1
    pool[abi.IDLE_BYTES] -= data[_SIZE]
    with code.for_range(place, pool[abi.IDLE_COUNT]) as later:
        pool[abi.IDLE_BLOCKS + later] = pool[abi.IDLE_BLOCKS + 1 + later]
    return data


def _free(pool: Word, data: Word) -> None:
    system = pool[abi.SYSTEM]
    system[abi.FREE](system[abi.CONTEXT], data[_BLOCK], data[_SIZE])


def _shrink(code: WordBuilder, pool: Word, most_bytes: int) -> None:
    with code.while_loop(lambda: (pool[abi.IDLE_BYTES] > most_bytes) | (pool[abi.IDLE_COUNT] > abi.MOST_IDLE_BLOCKS)):
        _free(pool, _take(code, pool, 0))


def allocate(code: WordBuilder, pool: Word, size: Word) -> Word:
    is_large, system = size >= abi.LEAST_RECYCLED, pool[abi.SYSTEM]
    alignment, data, grain = code.select(is_large, _PAGE, CACHE_LINE), code.variable(0), code.variable(1)
    with code.while_loop(lambda: is_large & (size // (2 * _CLASSES) >= grain[0])):
        grain[0] = code.select(grain[0].eq(1), abi.LEAST_RECYCLED // _CLASSES, grain[0] * 2)
    total = size.rounded_up(grain[0]) + alignment + _HEADER

    with code.if_then(is_large), _locked(code, pool):
        place = code.variable(pool[abi.IDLE_COUNT])
        with code.while_loop(lambda: data[0].eq(0) & (place[0] > 0)):  # The latest is the likeliest to be in cache.
            place[0] -= 1
            with code.if_then(pool[abi.IDLE_BLOCKS + place[0]][_SIZE].eq(total)):
                data[0] = _take(code, pool, place[0])
    with code.if_then(data[0].eq(0)):
        block = code.variable(system[abi.MALLOC](system[abi.CONTEXT], total))
        with code.if_then(block[0].eq(0)):
            with _locked(code, pool):
                _shrink(code, pool, 0)
            block[0] = system[abi.MALLOC](system[abi.CONTEXT], total)
        with code.if_then(block[0]):
            data[0] = new = (block[0] + _HEADER).rounded_up(alignment)
            new[_BLOCK], new[_SIZE] = block[0], total
    return data[0]


def release(code: WordBuilder, pool: Word, data: Word, _size: Word) -> Word:
    with code.if_then(data):
        is_kept = (data[_SIZE] >= abi.LEAST_RECYCLED + _PAGE) & (data[_SIZE] <= abi.MOST_IDLE_BYTES)
        with code.if_then(is_kept.eq(0)):
            _free(pool, data)
        with code.if_then(is_kept), _locked(code, pool):
            pool[abi.IDLE_BLOCKS + pool[abi.IDLE_COUNT]] = data
            pool[abi.IDLE_COUNT] += 1
            pool[abi.IDLE_BYTES] += data[_SIZE]
            _shrink(code, pool, abi.MOST_IDLE_BYTES)
    return data


def allocate_zeros(code: WordBuilder, pool: Word, count: Word, item_size: Word) -> Word:
    data = pool[abi.MALLOC](pool, size := count * item_size)
    with code.if_then(data):
        code.call_c("memset", data, 0, size)
    return data


def reallocate(code: WordBuilder, pool: Word, old: Word, size: Word) -> Word:
    new = pool[abi.MALLOC](pool, size)
    with code.if_then(new.ne(0) & old.ne(0)):
        code.call_c("memcpy", new, old, code.minimum(size, old[_BLOCK] + old[_SIZE] - old))
        pool[abi.FREE](pool, old, 0)
    return new
