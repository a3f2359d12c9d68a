"""Ticks for ratios on a log axis. This imports matplotlib, so import it only to draw."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import Locator, MaxNLocator

MOST_TICKS = 7


class RatioTicks(Locator):
    """Round numbers, such as 0.5, 1 and 2, however wide or narrow the view."""

    def __call__(self) -> Sequence[float]:
        assert self.axis is not None
        return self.tick_values(*sorted(self.axis.get_view_interval()))

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        if vmax < 3 * vmin:
            return [tick for tick in MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(vmin, vmax) if tick > 0]
        powers = np.arange(np.floor(np.log10(vmin)), np.ceil(np.log10(vmax)))
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            ticks = np.outer(10**powers, steps).ravel()
            ticks = ticks[(ticks >= vmin) & (ticks <= vmax)]
            if len(ticks) <= MOST_TICKS:
                return list(ticks)
        return list(10 ** powers[powers % np.ceil(len(powers) / MOST_TICKS) == 0])


def plain(tick: float, _: float) -> str:
    return np.format_float_positional(tick, 8, fractional=False, trim="-")
