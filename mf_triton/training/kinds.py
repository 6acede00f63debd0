"""The choice of recipe: which kind of model some settings train."""

from typing import Any

from mf_triton.settings import Settings
from mf_triton.training.kind import Kind
from mf_triton.training.next.training import NextTraining
from mf_triton.training.ranking.training import RankingTraining
from mf_triton.training.rating.training import RatingTraining

TRAININGS: dict[str, type[Kind[Any]]] = {
    "default": RatingTraining,
    "ranking": RankingTraining,
    "next": NextTraining,
}


def training_for(settings: Settings) -> Kind[Any]:
    return TRAININGS[settings.train.recipe](settings)
