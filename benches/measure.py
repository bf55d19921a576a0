"""Benchmarks callward. Start it with `benches/run`, on an otherwise idle machine."""

import argparse
import pathlib

import chart
import compare
import features
import results
import scale
from harness import enter_temporary_directory

PARTS = ["compare", "features", "scale"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run only the workloads and features whose name contains TEXT"
    )
    parser.add_argument("--rounds", type=int, default=5, help="the number of rounds; the median is reported")
    parser.add_argument("--seconds", type=float, default=1, help="the duration of each measurement in a round")
    parser.add_argument("--chart", type=pathlib.Path, metavar="FILE", help="write the comparison to FILE as SVG")
    args = parser.parse_args()
    parts = args.part or PARTS
    metrics_by_workload = {}
    with enter_temporary_directory():
        for workload, tool_result in results.build_comparison_workloads().items():
            if "compare" in parts and args.only in workload:
                metrics_by_workload[workload] = compare.measure_proxies(tool_result, args.rounds, args.seconds)
                compare.print_comparison(workload, metrics_by_workload[workload])
        if "features" in parts:
            features.measure_features(args.rounds, args.seconds, args.only)
        if "scale" in parts:
            scale.measure_scalability()
    if args.chart and metrics_by_workload:
        args.chart.write_text(chart.render_chart(metrics_by_workload))


if __name__ == "__main__":
    main()
