"""The variances of a local level or a local linear trend, by maximum likelihood.

Both sides start from the same values and the same first state. The result is the variances, against
those that statsmodels finds when it is told to converge fully.
"""

from types import SimpleNamespace

import numpy as np
import numpyro.distributions as dist

import jaxfd as fd

WIDE = 100.0


def variant(kind, steps):
    n, rng = 1 + (kind == "trend"), np.random.default_rng(0)
    slope = rng.normal(0, 0.05, int(steps)).cumsum() * (n - 1)
    ys = (slope + rng.normal(0, 0.8, int(steps))).cumsum() + rng.normal(0, 0.5, int(steps))

    def by_statsmodels(**options):
        from statsmodels.tsa.statespace.structural import UnobservedComponents

        model = UnobservedComponents(ys, ["llevel", "lltrend"][n - 1], loglikelihood_burn=0)
        model.initialize_known(np.zeros(n), WIDE**2 * np.eye(n))
        return lambda: model.fit(np.ones(n + 1), disp=0, **options).params

    def ours():
        plant = fd.LinearSystem(
            A=np.triu(np.ones((n, n))),
            C=np.eye(n)[0],
            Q=lambda u, p: p["state"],
            R=lambda u, p: p["sensor"],
            initial=dist.Normal(np.zeros(n), WIDE),
            params={"sensor": 1.0, "state": np.ones(n)},
        )
        detector = fd.GaussianFilter(plant, None)
        return lambda: fd.fit(detector, ys).to_frame().value

    return SimpleNamespace(
        TITLE=f"Fitting a local {kind}, {int(steps):,} steps, with standard errors",
        PEER="statsmodels",
        PEER_NEEDS="statsmodels",
        ours=ours,
        peer=by_statsmodels,
        reference=lambda: by_statsmodels(pgtol=1e-10, factr=10, maxiter=500)(),
    )
