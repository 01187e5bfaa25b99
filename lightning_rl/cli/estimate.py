"""`lightning-rl estimate`."""

import argparse

from lightning_rl.cli.inspect_data import add_reading_arguments, reading_arguments
from lightning_rl.cli.trained import add_model_arguments, open_model
from lightning_rl.importing import importing
from lightning_rl.results.reports import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="one to judge, or several to rank")
    parser.add_argument("--data", nargs="+", required=True, metavar="LOGS", help="logged episodes, as fit reads them")
    parser.add_argument("--horizon", type=int, help="the most steps of an episode (default: the log's longest)")
    parser.add_argument("--seed", type=int, default=0, help="decides the fits")
    parser.add_argument("--clip_actions", action="store_true", help="accept actions mostly outside a policy's bounds")
    add_model_arguments(parser)
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> Report:
    with importing():
        from lightning_rl.data.trajectory_module import TrajectoryDataModule
        from lightning_rl.estimation.estimator import estimate

    models = {path: open_model(argparse.Namespace(checkpoint=path, config=args.config)) for path in args.checkpoints}
    data = TrajectoryDataModule(args.data[0] if len(args.data) == 1 else args.data, **reading_arguments(args))
    results = estimate(models, data, args.horizon, args.seed)
    ranking = [result.to_dict() for result in results]
    return ranking[0] | {"ranking": ranking}


def describe(report: Report) -> str:
    lines = [f"{'return':>10}  {'95% interval':>24}  uncovered  checkpoint"]
    for row in report["ranking"]:
        interval = f"{row['low']:.2f} to {row['high']:.2f}"
        doubt = "" if row["trusted"] else "  (do not trust)"
        lines.append(f"{row['return']:10.2f}  {interval:>24}  {row['uncovered']:9.0%}  {row['name']}{doubt}")
    lines.append(f"{report['log_return']:10.2f}  {'':35}  the log itself")
    return "\n".join([*lines, f"Returns are undiscounted, over at most {report['horizon']} steps."])
