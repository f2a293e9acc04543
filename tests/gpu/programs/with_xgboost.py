"""XGBoost adds a tree in each round. The CPU and the GPU both use its VMM memory on the host."""

import itertools
import json
import sys

import numpy
from stepper import drive

try:
    import xgboost
except ModuleNotFoundError as error:
    print(error, file=sys.stderr)
    sys.exit(77)


def states():
    features = numpy.random.default_rng(0).normal(size=(20000, 16)).astype(numpy.float32)
    data = xgboost.QuantileDMatrix(features, numpy.sin(3 * features).sum(1))
    settings = {"device": "cuda", "max_depth": 5, "eta": 0.05, "subsample": 0.8, "nthread": 1}
    booster = xgboost.Booster(settings, [data])
    for number in itertools.count():
        booster.update(data, number)
        if number == 0:  # without a GPU, it would go on with the CPU
            assert "cuda" in json.loads(booster.save_config())["learner"]["generic_param"]["device"]
        yield booster.predict(data)


drive(numpy, states())
