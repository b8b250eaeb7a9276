"""Methods as a user would write them. `store.py` puts this file in the archive, and the tests run that copy."""

import torch

import recause
from pipeline.methods.method import Variant


class Settings(recause.MethodSettings):
    power: float | None = None


def tally(data, settings, context):
    """Every documented array moves the scores, so a change in what one holds changes the lists."""

    def per_item(item, values):
        return torch.zeros(data.items, device=data.device).index_add_(0, item, values.float())

    events = data.timeline
    day = 86_400e6
    scores = data.popularity + per_item(data.item, 2 * data.like + 0.5 * data.engaged + data.user / data.users)
    scores += per_item(data.item, (data.time - data.time.max()) / (10 * day))
    scores += per_item(events.item, 0.3 * events.click - 0.1 + (events.moment - events.moment.min()) / (100 * day))
    scores += per_item(events.item, 0.01 * (events.user % 3) + 0.01 * (events.slate >= 0))
    return recause.Fit({recause.MAIN: recause.ItemScores(scores + data.features["look"].vectors[:, 0])})


def clicks_of(data):
    clicks = torch.zeros(data.users, data.items, device=data.device)
    clicks[data.user, data.item] = 1
    return clicks


def taste(data, settings, context):
    looks = data.features["look"].vectors
    users = clicks_of(data) @ looks
    plain, centred = recause.Dot(users, looks), recause.Dot(users=users - users.mean(0), items=looks)
    diagnostics = {"centred": context.validator(centred)} if context.validator else {}
    return recause.Fit(readings={recause.MAIN: plain, "centred": centred}, diagnostics=diagnostics)


def together(data, settings, context):
    clicks = clicks_of(data)
    power, scorer = context.best(
        (power, recause.ItemToItem(data.clicked, clicks.T @ clicks, (data.popularity + 1.0) ** -power))
        for power in ([4.0, 0.5] if settings.power is None else [settings.power])
    )
    by_name = recause.ItemToItem(history=data.clicked, weights=clicks.T @ clicks, scale=clicks.mean(0))
    return recause.Fit({recause.MAIN: scorer, "popular": by_name}, {"power": power})


def look(profile, settings):
    return ["look"]


PLUG_INS = [
    recause.Method("tally", Settings, tally, features=look, needs=[recause.Need("likes", lambda data, _: data.likes)]),
    recause.Method("taste", Settings, taste, features=look, readings=[Variant("centred", "variant")]),
    recause.Method("together", Settings, together, readings=[Variant("popular", "ablation")], role="baseline"),
]
