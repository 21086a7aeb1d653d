"""How long to wait before starting again what has just failed."""

from dataclasses import dataclass

from fpm.config.settings import PoolSettings

_LEAST_HEALTHY_RUN = 1.0


@dataclass(frozen=True, slots=True)
class Backoff:
    delay: float | None = None  # None until there has been a failure
    retry_at: float = 0.0

    def after_failed_start(self, settings: PoolSettings, now: float) -> "Backoff":
        delay = 2 * self.delay if self.delay else settings.pm_restart_backoff
        delay = min(delay, settings.pm_restart_backoff_max or delay)
        return Backoff(delay, now + delay)

    def after_crash(self, lifetime: float, settings: PoolSettings, now: float) -> "Backoff":
        """A lone crash is mended at once. A run longer than the longest delay is a healthy one."""
        if self.delay is None or lifetime > max(
            settings.pm_restart_backoff_max, _LEAST_HEALTHY_RUN
        ):
            return Backoff(0.0, now)
        return self.after_failed_start(settings, now)
