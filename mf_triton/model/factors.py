"""The classes that the pickles of versions 1 and 2 name, so that those still open."""

from dataclasses import fields
from typing import Any

from .ranking import RankingModel
from .rating import RatingModel
from .sides import FeatureModel, Side, UserPrior  # noqa: F401


class Factors(RatingModel):
    """A model of either kind, which turns into today's class as it is unpickled."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = RankingModel if state.get("temperature") else RatingModel
        own = {x.name: state[x.name] for x in fields(kind) if state.get(x.name) is not None}
        vars(self).update(vars(kind(**own)))
        object.__setattr__(self, "__class__", kind)
