"""`make bench`: times the product, and its peers in the same run. Use an idle machine."""

import argparse
from pathlib import Path

from benchmarks.speed import against_obp, features, next_day, recipe, retrieval, sources, whole_runs
from benchmarks.speed.measure import BenchmarkSettings, export_revision
from benchmarks.speed.shapes import SHAPES

OTHER_SECTIONS = {
    "second-batch": whole_runs.benchmark_second_batch,
    "next-day": next_day.benchmark_next_day,
    "sources": sources.benchmark_sources,
    "retrieval": retrieval.benchmark_retrieval,
    "kernel": recipe.benchmark_kernel,
    "recipe": recipe.benchmark_whole_log,
    "obp": against_obp.benchmark_against_obp,
    "airflow": features.benchmark_airflow,
    "parts": features.benchmark_steps,
    "features": features.benchmark_features,
    "features-in-airflow": features.benchmark_features_in_airflow,
}
SECTIONS = [*SHAPES, *OTHER_SECTIONS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default all")
    add("--size", type=float, default=1, help="scales every input: 0.01 is a quick trial")
    add("--baseline", metavar="REVISION", help="also run this git revision on each shape")
    add("--repeats", type=int, default=1, help="runs of each shape; reports the median")
    add("--growth", action="store_true", help="also run each shape at a tenth of its size")
    add(
        "--cache",
        type=Path,
        default=BenchmarkSettings.cache,
        help="where generated worlds are kept",
    )
    add("--prepare", action="store_true", help="only write the shapes' worlds, and compile")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    cache = options.cache.resolve()
    baseline = options.baseline and export_revision(options.baseline, cache)
    bench = BenchmarkSettings(options.size, cache, baseline, options.repeats)

    for name in options.sections or SECTIONS:
        if options.prepare:
            if name in SHAPES:
                whole_runs.prepare(SHAPES[name], bench)
            continue
        print(name, flush=True)
        if name in SHAPES:
            lines = whole_runs.benchmark_shape(name, bench, options.growth or not options.sections)
        else:
            lines = OTHER_SECTIONS[name](bench)
        for line in lines:
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
