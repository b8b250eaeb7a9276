"""The lists that need no training, measured in every run: chance, the most clicked items, the fallback and baskets."""

from collections.abc import Iterable

from data_contracts import Parts, Views
from pipeline.dataset import tensors
from pipeline.dataset.assembly import Dataset
from pipeline.evaluation.stage import Evaluation, Measurement, Result, measure_untrained
from pipeline.fitting.baskets import TOGETHER, choose_baskets
from pipeline.fitting.fallback import Fallback, choose_fallback
from pipeline.methods.chance import chance_scorer
from pipeline.scoring.rules.counts import Popularity
from pipeline.storage.job import Job

CHANCE = "random"
POPULARITY = "popularity"
FALLBACK = "fallback"
PLAIN_FALLBACK = "fallback-no-attributes"


def measure_floors(job: Job, dataset: Dataset, tested: Iterable[Evaluation]) -> dict[str, Measurement]:
    """Test metrics of chance and of popularity, which a champion should beat, whether or not the study lists them."""
    plain = (each for each in tested if each.model.components[0].is_plain_form_of(each.model.name))
    listed = {each.model.name: each for each in plain if each.model.formula() == each.model.name}
    popularity = Popularity.of(tensors.click_counts(dataset, job.device)[1])
    scorers = {CHANCE: chance_scorer(dataset.profile.items, job.device), POPULARITY: popularity}
    views = dataset.views(Parts.TEST)
    return {name: listed.get(name) or measure_untrained(job, dataset, name, scorers[name], views) for name in scorers}


def measure_fallback(job: Job, dataset: Dataset) -> list[Result]:
    """Test metrics of the users with no earlier clicks, who get the fallback whatever the method.

    If that uses attributes, the same without them follows.
    """
    if Views.COLD not in dataset.split.record.test.views:
        return []
    chosen, known = choose_fallback(job, dataset), tensors.known_of(dataset, job.device)
    options = {FALLBACK: chosen} | ({PLAIN_FALLBACK: Fallback(half_life=chosen.half_life)} if chosen.attributes else {})
    measured = (
        measure_untrained(job, dataset, name, each.scorer(known), [Views.COLD], each) for name, each in options.items()
    )
    return [row for each in measured for row in each.results]


def measure_baskets(job: Job, dataset: Dataset) -> list[Result]:
    """Test metrics of what answers a basket in the champion's place, if anything does."""
    baskets = choose_baskets(job, dataset)
    if not (baskets and baskets.answers_baskets and Views.BASKET in dataset.split.record.test.views):
        return []
    scorer = baskets.scorer(tensors.known_of(dataset, job.device))
    return measure_untrained(job, dataset, TOGETHER, scorer, [Views.BASKET], baskets).results
