"""Summary statistics of the trials. Every candidate counts, whatever its verdict.

Uplifts are relative to the baseline. Picks are the first five promotions, and then reviews.
"""

import fnmatch

import numpy as np
import pandas as pd

PICK_COUNT = 5
CLEAR_LOSS, CLEAR_GAIN = -0.02, 0.03
_FAMILIES = (
    *(f"real/*-{serving}-*" for serving in ("unknown", "greedy", "declared", "epsilon")),
    *(f"real/*-{batch_size}" for batch_size in (1, 3, 12)),
    *(f"real/{strength}-*" for strength in ("strong", "weak")),
    "real/strong-declared-*",
    "real/strong-epsilon-*",
    *(f"{family}/*" for family in ("real", "violation", "field", "flaw", "retrieval")),
    "*",
)


def summarize(rows: pd.DataFrame) -> dict[str, float]:
    rows = rows.reset_index(drop=True)
    runs = [run for _, run in rows.groupby(["study", "seed"])]
    promoted, reviewed = (rows[rows["verdict"] == verdict] for verdict in ("promote", "review"))
    is_bad = (rows["truth"] <= 0) | rows["breaks_guardrail"]
    is_wrong = (rows["verdict"].eq("promote") & is_bad) | (rows["verdict"].eq("reject") & ~is_bad)
    is_pick = rows["verdict"].isin(["promote", "review"])
    true_rank = rows.groupby(["study", "seed"])["truth"].rank(ascending=False)
    is_clear_gain = (rows["truth"] > CLEAR_GAIN) & (true_rank <= PICK_COUNT)

    def compute_mse(column: str) -> float:
        return float(((rows[column].fillna(0) - rows["truth"]) ** 2).mean())

    def compute_run_share(selected: pd.DataFrame) -> float:
        return len(selected.groupby(["study", "seed"])) / len(runs)

    has_recipe = "recipe" in rows and rows["recipe"].notna().all()
    return {
        "runs": len(runs),
        "held": pd.Series(list(map(_compute_captured_uplift, runs))).mean(),
        "picks no better": is_bad[is_pick].mean(),
        "picks clearly worse": (rows["truth"][is_pick] < CLEAR_LOSS).mean(),
        "clear gains picked": is_pick[is_clear_gain].mean(),
        "promote or reject": rows["verdict"].isin(["promote", "reject"]).sum(),
        "wrong verdicts": is_wrong.sum(),
        "rmse": compute_mse("uplift") ** 0.5,
        "mse/recipe": compute_mse("uplift") / compute_mse("recipe") if has_recipe else np.nan,
        "coverage": rows["truth"].between(rows["low"], rows["high"]).mean(),
        "half-width": (rows["high"] - rows["low"]).mean() / 2,
        "promoted": len(promoted) / len(runs),
        "reviews": len(reviewed) / len(runs),
        "unreliable": rows["verdict"].eq("unreliable").sum() / len(runs),
        "false runs": compute_run_share(rows[rows["verdict"].eq("promote") & is_bad]),
        "review runs": compute_run_share(reviewed),
        "alarm runs": compute_run_share(rows[rows["code"].str.contains("mismatch|leaks")]),
        "unpooled runs": compute_run_share(rows[rows["estimator"] == "dr_paired"]),
        "unseen promoted": (promoted["unseen"] > 0.1).sum() / len(runs),
    }


def _compute_captured_uplift(run: pd.DataFrame) -> float:
    """Return the picks' total true uplift, as a fraction of the best possible picks'."""
    best = run.query("truth > 0 and not breaks_guardrail")["truth"].nlargest(PICK_COUNT).sum()
    picks = pd.concat(run[run["verdict"] == verdict] for verdict in ("promote", "review"))
    return picks["truth"].head(PICK_COUNT).sum() / best if best else np.nan


def summarize_studies(trials: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each study, and one for each pattern of `_FAMILIES`."""
    groups = dict(list(trials.groupby("study", sort=False)))
    studies = list(groups)
    for pattern in _FAMILIES:
        if len(rows := trials[trials["study"].isin(fnmatch.filter(studies, pattern))]):
            groups[pattern] = rows
    return pd.DataFrame({name: summarize(rows) for name, rows in groups.items()}).T


def compute_calibration(trials: pd.DataFrame) -> pd.DataFrame:
    """Return the share of truly better candidates in five equal-width bins of `chance_better`."""
    bins = pd.cut(trials["chance"], np.linspace(0, 1, 6), include_lowest=True)
    grouped = trials.assign(better=trials["truth"] > 0).groupby(bins, observed=True)
    return grouped.agg(
        candidates=("chance", "size"), predicted=("chance", "mean"), observed=("better", "mean")
    )
