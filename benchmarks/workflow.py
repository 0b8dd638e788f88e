"""The calls after a fit, Bambi and Dask, against the way to do the same without this library."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special, stats

import pymc_lgs as lgs
from benchmarks import models
from benchmarks.exact import moments
from benchmarks.harness import Race, add, close
from benchmarks.sampling import SETTINGS, nuts, same_means, worst_ess


def loo(build):
    import arviz as az

    model = build()
    idata = lgs.sample(model=model, **SETTINGS)

    def theirs():
        return az.loo(pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False))

    def agree(ours, theirs):
        # Importance sampling over the latents is optimistic by a few percent of `p`.
        return bool(abs(ours.elpd - theirs.elpd) < 0.5 + 0.05 * theirs.p)

    return Race(lambda: lgs.loo(model, idata), {"`az.loo` with its log likelihood": theirs}, agree)


def gp_loo(points=200):
    model = models.gaussian_process(points, marginal=True)
    idata, kernels = lgs.sample(model=model, **SETTINGS), [np.eye(points) + 1] * 1000
    floor = {"an inverse for each of 1,000 draws": lambda: sum(map(np.linalg.inv, kernels))}
    return Race(lambda: lgs.loo(model, idata), floor, agree=None)


def product_sds(rows=20_000, responses=12):
    X, rng = models.regression_data(rows, 20)[0], np.random.default_rng(0)
    with pm.Model() as model:
        mu = pm.Deterministic("mu", X @ pm.Normal("B", shape=(20, responses)))
        pm.Normal("y", mu, observed=rng.normal(size=(rows, responses)))

    def by_hand():
        return [
            ((X @ np.linalg.inv(X.T @ X + np.eye(20))) * X).sum(1) ** 0.5 for _ in range(responses)
        ]

    return Race(lambda: lgs.posterior(model)["mu"].sd, {"NumPy by hand": by_hand}, agree=None)


def batch(rows, seed):
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=(rows, 20)), rng.integers(50, size=rows)
    return {"x": x, "group": group, "response": rng.normal(x[:, 0] + group / 25)}


def with_data(data, known):
    with pm.Model(coords={"level": range(50)}) as model:
        x, group, response = (pm.Data(name, values) for name, values in data.items())
        u = pm.Normal("u", 0, models.scale("sd", 1.0, known), dims="level")
        mean = u[group] + x @ pm.Normal("beta", shape=20)
        pm.Normal(
            "y", mean, models.scale("sigma", 1.0, known), observed=response, shape=group.shape
        )
    return model


def predict(rows):
    new, model = batch(rows, 1), with_data(batch(5000, 0), known=False)
    idata, changed = lgs.sample(model=model, **SETTINGS), with_data(new, known=False)
    del new["response"]

    def theirs():
        return pm.sample_posterior_predictive(idata, changed, predictions=True, progressbar=False)

    def agree(*trees):
        return close(*([tree.predictions.y.mean(("chain", "draw"))] for tree in trees), 0.15)

    peer = {"`sample_posterior_predictive`": theirs}
    return Race(lambda: lgs.predict(model, new, idata=idata), peer, agree)


def forecast(steps=10_000, ahead=50):
    with pm.Model(coords={"time": range(steps)}) as model:
        sd, first = pm.HalfNormal("sd"), pm.Normal.dist()
        level = pm.GaussianRandomWalk("level", sigma=sd, init_dist=first, dims="time")
        y = pm.Data("readings", models.walk_data(steps), dims="time")
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=y, dims="time")
    idata, later = lgs.sample(model=model, **SETTINGS), {"time": range(steps, steps + ahead)}
    floor = {"one pass over the draws": idata["posterior"]["level"].to_numpy().sum}
    return Race(lambda: lgs.predict(model, coords=later, idata=idata), floor, agree=None)


def update(rows, count=5):
    """A stream of batches, of which the first follows a plain fit."""
    batches = [batch(rows, 0), *(batch(1000, 1 + k) for k in range(count))]
    model = with_data(batches[0], known=True)
    fit = lgs.posterior(model)

    def ours():
        post = fit
        vars(post).pop("_seen", None)  # what its first update works out, and it would keep
        for new in batches[1:]:
            post = post.update(new)
            result = moments(post["u"])
        return result

    def theirs():
        for end in range(2, len(batches) + 1):
            pm.set_data(
                {k: np.concatenate([b[k] for b in batches[:end]]) for k in batches[0]}, model
            )
            result = moments(lgs.posterior(model)["u"])
        return result

    return Race(ours, {"`set_data` and our own refit": theirs})


def refit(rows, known):
    data, model = batch(rows, 1), with_data(batch(rows // 2, 0), known)

    def fit(model):
        if known:
            return moments(lgs.posterior(model)["u"])
        return [lgs.sample(model=model, **SETTINGS).posterior["u"].mean(("chain", "draw"))]

    def ours():
        pm.set_data(data, model)
        return fit(model)

    fit(model)
    return Race(ours, {"building and fitting afresh": lambda: fit(with_data(data, known))})


def predictive(rows):
    old, new = batch(5000, 0), batch(rows, 1)
    post = lgs.posterior(with_data(old, known=True))
    del new["response"]

    def by_hand():
        known, wanted = (np.hstack([np.eye(50)[d["group"]], d["x"]]) for d in (old, new))
        cov = np.linalg.inv(np.eye(70) + known.T @ known)
        mean = wanted @ (cov @ (known.T @ old["response"]))
        return mean, np.sqrt(1 + np.einsum("ij,ij->i", wanted @ cov, wanted))

    return Race(lambda: moments(lgs.predictive(post, new)["y"]), {"NumPy by hand": by_hand})


def exact_draws(build, draw):
    post = lgs.posterior(build())
    shape = (4000, post.joint().mean.size)
    floor = {"drawing the normals": lambda: np.random.default_rng(0).standard_normal(shape)}
    return Race(lambda: draw(post), floor, agree=None)


def summary(build):
    import arviz as az

    model = build()
    idata = lgs.posterior(model).sample(random_seed=1)
    peer = {"`az.summary` of 4,000 draws": lambda: az.summary(idata, kind="stats")}
    return Race(lambda: lgs.posterior(model).summary(), peer, agree=None)


def evidence(call):
    model = models.schools()

    def by_smc():
        trace = pm.sample_smc(model=model, chains=2, cores=1, random_seed=1, progressbar=False)
        rows = np.ravel(trace.sample_stats.log_marginal_likelihood.values)
        return [np.nanmean(np.hstack(rows).astype(float))]

    return Race(lambda: [call(model)], {"`pm.sample_smc`": by_smc}, partial(close, tolerance=0.005))


def evidence_of_a_regression():
    (X, y), model = models.regression_data(2000, 50), models.regression(2000)

    def by_quadrature():
        variances, axes = np.linalg.eigh(25 + 4 * X @ X.T)
        sigma = np.arange(0.5, 1, 1e-3)
        logs = stats.norm(0, np.sqrt(variances + sigma[:, None] ** 2)).logpdf(y @ axes).sum(axis=1)
        return special.logsumexp(logs + stats.halfnorm.logpdf(sigma)) + np.log(1e-3)

    def agree(ours, theirs):
        return bool(abs(ours.log_evidence - theirs) < 0.05)

    return Race(lambda: lgs.evidence(model), {"quadrature by hand": by_quadrature}, agree)


def marginalize_and_recover():
    model = models.varying_slopes()

    def ours():
        return lgs.recover(nuts(lgs.marginalize(model), "nutpie"), model, random_seed=1)

    return Race(ours, {"nutpie": partial(nuts, model, "nutpie")}, same_means, worst_ess)


def recover():
    model = models.varying_slopes()
    trace = lgs.sample(model=model, var_names=["sd_a", "sd_b", "sigma"], **SETTINGS)
    floor = {"drawing the normals": lambda: np.random.default_rng(0).standard_normal((4000, 172))}
    return Race(lambda: lgs.recover(trace, model), floor, agree=None)


def validate():
    model = models.regression(1000, 10, known=True)
    peer = {"`pm.sample`": partial(pm.sample, 2500, model=model, **SETTINGS)}
    return Race(lambda: lgs.validate(model, random_seed=1), peer, lambda check, _: bool(check))


def bambi():
    import bambi as bmb

    data = batch(2000, 0)
    table = pd.DataFrame({"y": data["response"], "x": data["x"][:, 0], "g": data["group"]})
    model = bmb.Model("y ~ x + (1 | g)", table, categorical="g")
    peer = {"`fit` with nutpie": partial(model.fit, inference_method="nutpie", **SETTINGS)}
    return Race(lambda: lgs.sample(model=model, **SETTINGS), peer, same_means, worst_ess)


def dask(rows=2_000_000):
    import dask.array as da

    X, y = (da.from_array(a, chunks=100_000) for a in models.regression_data(rows, 50))
    peer = {"`dask.array.linalg.lstsq`": lambda: [da.linalg.lstsq(X, y)[0].compute()]}
    return Race(lambda: moments(lgs.LinearRegression(X, noise_sd=1).posterior(y)), peer)


def walk():
    return models.local_level(10_000, known=True)


def slopes():
    return models.varying_slopes(known=True)


GROUPS = {
    "loo": {
        "`loo`, exact regression": partial(loo, lambda: models.regression(known=True)),
        "`loo`, varying slopes": partial(loo, lambda: models.varying_slopes()),
        "`loo`, correlated slopes": partial(loo, lambda: models.correlated_slopes()),
        "`loo`, five crossed factors": partial(
            loo, lambda: models.crossed(3000, (60, 30, 20, 10, 5))
        ),
        "`loo`, a scale for each of 60 groups": partial(loo, lambda: models.scale_per_group(60)),
        "`loo`, GP of 200 points": gp_loo,
    },
    "prediction": {
        "`predict`, 100 rows": partial(predict, 100),
        "`predict`, 10,000 rows": partial(predict, 10_000),
        "`predict`, 50 steps after 10,000": forecast,
        "`predictive`, 100 rows": partial(predictive, 100),
        "`predictive`, 500,000 rows": partial(predictive, 500_000),
        "`Posterior.sample`, varying slopes": partial(exact_draws, slopes, lambda p: p.sample()),
        "`Posterior.sample`, 10,000 steps": partial(exact_draws, walk, lambda p: p.sample()),
        "`Gaussian.sample`, 10,000 steps": partial(
            exact_draws, walk, lambda p: p["level"].sample(4000)
        ),
        "`posterior` and `summary`, varying slopes": partial(summary, slopes),
        "`posterior` and `summary`, 10,000 steps": partial(summary, walk),
        "sds of `X @ B`, 20,000 x 12": product_sds,
    },
    "updating": {
        "`update`, 5 x 1,000 rows after 1e4": partial(update, 10_000),
        "`update`, 5 x 1,000 rows after 2e5": partial(update, 200_000),
        "`update`, 5 x 1,000 rows after 2e6": partial(update, 2_000_000),
        "`set_data` and `posterior`, 200 rows": partial(refit, 200, True),
        "`set_data` and `posterior`, 2e5 rows": partial(refit, 200_000, True),
        "`set_data` and `sample`, 5,000 rows": partial(refit, 5000, False),
    },
    "evidence": {
        "`evidence`, eight schools": partial(evidence, lambda m: lgs.evidence(m).log_evidence),
        "`evidence`, regression": evidence_of_a_regression,
        "`compare`, a model with itself": partial(
            evidence, lambda m: lgs.compare({"a": m, "b": m})["log_evidence"].iloc[0]
        ),
    },
    "workflow": {
        "`marginalize`, nutpie, `recover`": marginalize_and_recover,
        "`recover`, varying slopes": recover,
        "`validate`, regression": validate,
        "Bambi, 50 groups": bambi,
        "Dask, 2e6 x 50": dask,
    },
}
for group, rows in GROUPS.items():
    for name, setup in rows.items():
        add(group, name, setup)
