"""Notices when GRPO has nothing left to learn from."""

import logging
from collections.abc import Mapping

from crisp_jax.config.training import GrpoConfig

_WARN_AFTER = 3
_log = logging.getLogger(__name__)


class CollapseWatch:
    """Counts the steps in a row whose outputs are nearly all invalid, or all rewarded alike."""

    def __init__(self, grpo: GrpoConfig) -> None:
        self._grpo, self._steps, self._idle, self._invalid = grpo, 0, 0, 0
        self.step = 0  # The last one seen.

    def __call__(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Returns whether to stop after this step."""
        is_invalid = metrics["invalid_share"] >= self._grpo.stop_invalid_share
        is_idle = is_invalid or (metrics["no_signal_share"] == 1 and not self._grpo.distill_weight)
        self.step, self._steps = step, self._steps + 1
        self._idle, self._invalid = (self._idle + 1) * is_idle, (self._invalid + 1) * is_invalid
        if self._idle == _WARN_AFTER:
            what = "outputs have been invalid" if is_invalid else "no group's rewards have differed"
            _log.warning("grpo: at step %d, %s for %d steps", step, what, self._idle)
        return 0 < self._grpo.stop_after <= self._idle

    @property
    def has_collapsed(self) -> bool:
        """A run shorter than `grpo.stop_after` has collapsed too, if all of it was invalid."""
        patience = self._grpo.stop_after
        return bool(patience) and (patience <= self._idle or 0 < self._steps == self._invalid)
