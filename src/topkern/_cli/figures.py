"""Times and rates as the commands print them."""

from topkern._cli.output import say
from topkern._measure.roofline import Ceilings


def figure(value: float) -> str:
    """At least three digits."""
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(us: float) -> str:
    return f"{figure(us)} us" if us < 9999 else f"{figure(us / 1e3)} ms" if us < 9999e3 else f"{us / 1e6:.0f} s"


def rate_of(per_second: float, unit: str) -> str:
    prefix, size = ("T", 1e12) if per_second >= 1e12 else ("G", 1e9) if per_second >= 1e9 else ("M", 1e6)
    return f"{figure(per_second / size)} {prefix}{unit}"


def say_ceilings(ceilings: Ceilings) -> None:
    fp8 = f", {rate_of(ceilings.fp8_tflops * 1e12, 'FLOP/s')} in FP8" if ceilings.fp8_tflops else ""
    rates = f"{rate_of(ceilings.matmul_tflops * 1e12, 'FLOP/s')}{fp8}, {rate_of(ceilings.read_gbps * 1e9, 'B/s')} read"
    say(rates, lead="Measured ceilings: ")
