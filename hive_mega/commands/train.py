"""Train one stage, or resume it. Start it with deepspeed, torchrun, srun or alone."""

import argparse

from hive_mega.cluster.launcher import Launch
from hive_mega.cluster.signals import stopping_gently
from hive_mega.commands.launched import add_rank_arguments, as_one_of_the_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rank_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print the settings and stop"
    )


def run(arguments: argparse.Namespace) -> None:
    launch = Launch.from_environment()
    with stopping_gently(speaks=launch.rank == 0), as_one_of_the_ranks(arguments) as (request, watchdog):
        from hive_mega.job.preparation import prepare_job

        job = prepare_job(request, launch.ranks)
        if not arguments.dry_run:
            from hive_mega.train.start import start_job

            start_job(job, launch, watchdog)
        elif launch.rank == 0:
            print(*(f"# {note}" for note in job.notes), job.config.as_yaml(), sep="\n", end="")
