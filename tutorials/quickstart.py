"""Fit a mixed probit to the bundled Train data, and ask what an hour of travel is worth."""

import choice_dists as cd

train = cd.datasets.load_train()
model = cd.ProbitModel(
    "choice ~ price + time + change | 0 | comfort",
    train,
    id="id",
    random=["time"],
    fixed={"price": -0.001},
)
fit = cd.fit_mle(model)
print(fit.summary())

# Price is in guilder cents and time in minutes.
per_hour = 60 / 100 / fit.fixed["price"]
low, high = sorted(per_hour * fit.confint().loc["time"])
print(f"\nAn hour is worth {per_hour * fit.params['time']:.2f} guilders ({low:.2f} to {high:.2f}).")
