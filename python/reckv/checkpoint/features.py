"""Which table serves which token. A checkpoint does not say, and gin names only a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Features:
    item_table: str = ""
    action_table: str | None = None
    context_tables: tuple[str, ...] = ()
    """In token order."""
    rows: Mapping[str, int] = field(default_factory=dict)
    """Of the data-parallel tables, which share one tensor that does not record them."""
    action_values: tuple[float, ...] = ()
    """The value in a log that each action row stands for."""

    @property
    def event_tables(self) -> list[str]:
        return [self.item_table, *([self.action_table] if self.action_table else [])]


def _kuairand(*rows: int) -> Features:
    profile = (
        "user_active_degree",
        "follow_user_num_range",
        "fans_user_num_range",
        "friend_user_num_range",
        "register_days_range",
    )
    table_rows = dict(zip((*profile, "action_weights"), rows, strict=True))
    return Features("video_id", "action_weights", ("user_id", *profile), table_rows)


def _movielens(profile: Mapping[str, int], rows_per_star: int) -> Features:
    stars = tuple((row + 1) / rows_per_star for row in range(11))
    rows = {**profile, "action_weights": len(stars)}
    return Features("movie_id", "action_weights", ("user_id", *profile), rows, stars)


DATA_SETS = {
    "kuairand-pure": _kuairand(10, 9, 10, 8, 8, 226),
    "kuairand-1k": _kuairand(8, 9, 9, 8, 8, 233),
    "kuairand-27k": _kuairand(10, 9, 10, 8, 8, 246),
    "ml-1m": _movielens({"sex": 3, "age_group": 8, "occupation": 22, "zip_code": 3440}, 1),
    "ml-20m": _movielens({}, 2),
}
