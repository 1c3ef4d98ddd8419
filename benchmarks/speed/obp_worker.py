"""Runs in obp's own environment, and imports nothing of offab."""

from __future__ import annotations

import json
import sys
import time

import numpy as np
from obp import ope

CAP = 3.0


def main(file: str, task: str) -> None:
    data = np.load(file)
    log = {name: data[name] for name in ("reward", "action", "position", "pscore")}
    context, q = data["context"], data["q"]
    # obp requires every item's probability and prediction at every position, for each row.
    log["estimated_rewards_by_reg_model"] = q[context]
    estimators = {
        "is": ope.InverseProbabilityWeighting(),
        "snips": ope.SelfNormalizedInverseProbabilityWeighting(),
        "dr": ope.DoublyRobust(),
    }
    if task == "values":
        estimators |= {
            "cis": ope.InverseProbabilityWeighting(lambda_=CAP),
            "dm": ope.DirectMethod(),
            "dr_capped": ope.DoublyRobust(lambda_=CAP),
            "dr_switch": ope.SwitchDoublyRobust(lambda_=CAP),
            "dr_shrunk": ope.DoublyRobustWithShrinkage(lambda_=(2 * CAP) ** 2),
            "sndr": ope.SelfNormalizedDoublyRobust(),
        }
    seconds, values = 0.0, []
    for b in data["b"]:
        log["action_dist"] = b[context]
        start = time.perf_counter()
        values.append(
            {
                name: float(estimator.estimate_policy_value(**log))
                for name, estimator in estimators.items()
            }
            if task == "values"
            else {
                name: estimator.estimate_interval(**log, n_bootstrap_samples=100, random_state=0)[
                    "mean"
                ]
                for name, estimator in estimators.items()
            }
        )
        seconds += time.perf_counter() - start
        del log["action_dist"]
    print(json.dumps({"seconds": seconds, "values": values}))


if __name__ == "__main__":
    main(*sys.argv[1:])
