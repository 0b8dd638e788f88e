"""The right answers, by methods that share nothing with the library.

``python -m tests.multimodal.reference [name ...]`` writes them to answers.json. The work is done
in the priors' normal scores. Sequential Monte Carlo from the prior, and chains from the values that
generated the data and from their images, locate the mass. Importance sampling from a Gaussian
mixture that is fitted to them all then weighs it.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

from tests.multimodal import curves, factors, kernels, mixtures  # noqa: F401
from tests.multimodal.case import CASES

ANSWERS = Path(__file__).with_name("answers.json")
LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


class Reference:
    def __init__(self, case, rng):
        self.case, self.rng, self.priors = case, rng, case.distributions()
        self.shapes = [np.shape(case.truth[name]) for name in self.priors]
        self.ends = np.cumsum([np.prod(shape, dtype=int) for shape in self.shapes])

    def values(self, scores):
        parts = np.split(special.ndtr(scores.clip(-6, 6)), self.ends[:-1], axis=1)
        return {
            name: prior.ppf(part.reshape(-1, *shape))
            for (name, prior), part, shape in zip(self.priors.items(), parts, self.shapes)
        }

    def scores(self, values):
        ranks = [
            (prior.cdf(values[name]) + prior.cdf(np.subtract(values[name], 1e-9))).ravel() / 2
            for name, prior in self.priors.items()
        ]
        return special.ndtri(np.concatenate(ranks))

    def log_likelihood(self, scores):
        values = self.values(scores)
        with np.errstate(all="ignore"):
            parts = [
                self.case.log_likelihood(
                    SimpleNamespace(**{name: v[k : k + 250] for name, v in values.items()})
                )
                for k in range(0, len(scores), 250)
            ]
        return np.fmax(np.concatenate(parts), -1e30)

    def moved(self, points, fits, power, steps):
        """Make Metropolis steps along differences between points, over a range of lengths."""
        for _ in range(steps):
            pairs = self.rng.integers(len(points), size=(2, len(points)))
            lengths = np.minimum(10 ** self.rng.uniform(-1.5, 0.2, (len(points), 1)), 1)
            offers = points + lengths * (points[pairs[0]] - points[pairs[1]])
            offered = self.log_likelihood(offers)
            gain = power * (offered - fits) - (offers**2 - points**2).sum(axis=1) / 2
            accepted = gain > -self.rng.exponential(size=len(points))
            points, fits = (
                np.where(accepted[:, None], offers, points),
                np.where(accepted, offered, fits),
            )
        return points, fits

    def from_prior(self, count=3000):
        points, power = self.rng.normal(size=(count, self.ends[-1])), 0.0
        fits = self.log_likelihood(points)
        while power < 1:

            def surplus(step, fits=fits):
                return 1 / (special.softmax(step * fits) ** 2).sum() - 0.6 * count

            step = 1 - power if surplus(1 - power) > 0 else optimize.brentq(surplus, 0, 1 - power)
            kept = self.rng.choice(count, count, p=special.softmax(step * fits))
            power = min(power + step + 1e-12, 1)
            points, fits = self.moved(points[kept], fits[kept], power, 6)
        return points

    def from_point(self, values):
        points = self.scores(values) + 1e-3 * self.rng.normal(size=(300, self.ends[-1]))
        return self.moved(points, self.log_likelihood(points), 1, 100 + 15 * self.ends[-1])[0]

    def weighed(self, fits, count):
        """Draw from the Gaussian components of all mixtures, with heavier tails."""
        shares = np.concatenate([each.weights_ for each in fits]) / len(fits)
        parts = [
            stats.multivariate_t(mean, cov, 5, seed=self.rng)
            for each in fits
            for mean, cov in zip(each.means_, each.covariances_)
        ]
        counts = self.rng.multinomial(count, shares / shares.sum())
        points = np.vstack([p.rvs(n).reshape(n, -1) for p, n in zip(parts, counts) if n])
        proposed = np.full(count, -np.inf)
        for part, share in zip(parts, shares):
            proposed = np.logaddexp(proposed, part.logpdf(points) + np.log(share))
        prior = stats.norm.logpdf(points).sum(axis=1)
        return points, self.log_likelihood(points) + prior - proposed

    def answer(self):
        def fitted(points, count):
            return GaussianMixture(count, reg_covar=1e-9, random_state=0).fit(points)

        truth = self.case.truth
        local = [fitted(self.from_point(truth | image), 1) for image in ({}, *self.case.images)]
        found = [fitted(self.from_prior(), 12)] * (1 + len(local) // 3) + local
        for count in (30_000, 30_000, 200_000):
            points, log_weights = self.weighed(found, count)
            weights = special.softmax(log_weights)
            flattened = special.softmax(0.8 * log_weights)
            again = points[self.rng.choice(count, 10_000, p=flattened)]
            found = [fitted(again, 12 + len(local))] * len(local) + local
        values, effective = self.values(points), 1 / (weights @ weights)
        columns, shares = self.case.columns(values), np.bincount(self.case.region(values), weights)
        quantiles = np.quantile(columns, LEVELS, axis=0, weights=weights, method="inverted_cdf")
        quantiles = np.vectorize(lambda q: float(f"{q:.8g}"))(quantiles)
        return {
            "effective_size": round(effective),
            "log_evidence": round(special.logsumexp(log_weights) - np.log(count), 3),
            "shares": shares.round(4).tolist(),
            "quantiles": quantiles.tolist(),
            "mass_below": (weights @ (columns <= quantiles[:, None])).round(3).tolist(),
        }


if __name__ == "__main__":
    answers = json.loads(ANSWERS.read_text())
    for name in sys.argv[1:] or CASES:
        answers[name] = Reference(CASES[name](), np.random.default_rng(0)).answer()
        print(name, *list(answers[name].values())[:3], flush=True)
        lines = (f' "{key}": {json.dumps(answers[key])}' for key in CASES if key in answers)
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
