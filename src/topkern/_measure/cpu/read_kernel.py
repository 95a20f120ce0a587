"""A plain read of memory. One stream cannot fill a core's queue of misses, so each thread follows several."""

from topkern._vector import CpuFunction, Int, Rows, Var, fold, loop, share, thread, unit, zeros

LINE_WORDS = 16


@CpuFunction
def read(words: Rows, sums: Rows, *, lines: Int, streams: int, ahead: int) -> None:
    """Adds `lines` cache lines for each stream into the thread's entry of `sums`, so that none can be skipped."""
    lanes, (first, last) = unit().lanes, share(lines)
    length, total = (last - first) * LINE_WORDS, Var(zeros("i32"))
    start = words.pointer + first * LINE_WORDS * streams
    for i in loop(0, length, LINE_WORDS):
        for stream in range(streams):
            line = start + (length * stream + i)
            if ahead:
                (line + ahead * LINE_WORDS).prefetch(1)
            for part in range(0, LINE_WORDS, lanes):
                total.value += (line + part).load(lanes)
    sums[thread()[0]] = fold(total.value)
