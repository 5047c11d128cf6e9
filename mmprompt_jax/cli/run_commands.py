"""The commands that make and score a run: `prepare`, `train`, `import` and `evaluate`."""

import argparse
from typing import Any

from mmprompt_jax.cli import arguments, plan_command
from mmprompt_jax.cli.arguments import MOVED_PATHS_HELP, OVERRIDES_HELP, Subparsers
from mmprompt_jax.errors import UserError


def add_prepare(commands: Subparsers) -> None:
    """Adds the command `prepare` and its flags."""
    summary = "Build the dataset ahead of training, and say what is in it."
    parser = arguments.add_command(commands, "prepare", prepare, summary, OVERRIDES_HELP)
    arguments.add_config(parser)


def prepare(args: argparse.Namespace) -> None:
    """Builds the config's dataset in the cache, and prints a summary of it."""
    settings = arguments.load_settings(args)
    from data_pipelines.store import prepare as preparation
    from mmprompt_jax.engine.resources import Resources

    preparation.check(settings.data)
    pretrained = Resources().pretrained(settings)
    dataset = preparation.prepare(settings.data, pretrained.preprocessor(pretrained.tokenizer))
    print(preparation.summarize(dataset))


def add_train(commands: Subparsers) -> None:
    """Adds the command `train` and its flags."""
    summary = "Train a model and test its best checkpoint. Run again, it resumes."
    parser = arguments.add_command(commands, "train", train, summary, OVERRIDES_HELP)
    arguments.add_config(parser)
    arguments.add_workdir(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="only check the run, and estimate what it needs"
    )
    parser.add_argument(
        "--devices", help=f"for --dry-run: {plan_command.DEVICES_HELP}; by default this machine's"
    )


def train(args: argparse.Namespace) -> None:
    """Trains or resumes a run, and prints its test scores, or without a test its validation's."""
    if args.dry_run:
        _rehearse_training(args)
        return
    if args.devices is not None:
        raise UserError("--devices is for --dry-run. Training uses all the devices that JAX finds.")
    settings = arguments.load_settings(args)
    from mmprompt_jax.training import job

    results = job.train(settings, args.workdir)
    _print_scores(results, "test" if "test" in results else "val")


def _rehearse_training(args: argparse.Namespace) -> None:
    """Checks that the workdir can take the run, and prints the run's plan. It writes no run."""
    (cell,) = plan_command.cells_of(args, may_sweep=False)
    from mmprompt_jax.planning import wording
    from mmprompt_jax.runs.folder import RunFolder, with_absolute_paths

    earlier = RunFolder(args.workdir).check_usable(with_absolute_paths(cell.settings))
    print(wording.report(plan_command.plan_for([cell], args.devices)))
    if earlier:
        print(f"\n{args.workdir} already holds this run. The plan is for all of it, from step 1.")


def add_import(commands: Subparsers) -> None:
    """Adds the command `import` and its flags."""
    summary = "Make a run from a checkpoint that was trained with the authors' code."
    parser = arguments.add_command(commands, "import", import_checkpoint, summary, prefixes=())
    parser.add_argument("--checkpoint", required=True, help="the .ckpt file")
    arguments.add_workdir(parser)
    parser.add_argument("--tokenizer", help="a hub id or a folder; by default bert-base-uncased")
    parser.add_argument("--classes", help="class names: one to a line, or JSON")


def import_checkpoint(args: argparse.Namespace) -> None:
    """Converts a checkpoint of the authors' PyTorch code to a run, and prints what it holds."""
    from mmprompt_jax.runs import importing

    manifest = importing.import_checkpoint(
        args.checkpoint, args.workdir, args.tokenizer, args.classes
    )
    prompt = manifest.settings.prompt
    if prompt.kind == "none":
        prompts = "no prompts"
    else:
        prompts = (
            f"{prompt.kind}-level prompts of length {prompt.length} "
            f"in layers {prompt.first_layer} to {prompt.last_layer}"
        )
    class_count = len(manifest.task.classes)
    print(f"Imported a model with {prompts} and {class_count} classes into {args.workdir}.")


def add_evaluate(commands: Subparsers) -> None:
    """Adds the command `evaluate` and its flags."""
    summary = "Score a run for each case, at any missing type and rate."
    epilog = f"{MOVED_PATHS_HELP} Another table given there is scored whole."
    parser = arguments.add_command(commands, "evaluate", evaluate, summary, epilog)
    arguments.add_workdir(parser)
    parser.add_argument("--split", choices=["train", "val", "test"], default="test")
    parser.add_argument("--missing-type", help="a modality, both or one; by default the run's own")
    parser.add_argument("--missing-rate", help="from 0 to 1; by default the run's own")
    parser.add_argument("--mask-seed", type=int, help="by default the run's seed")
    parser.add_argument("--curve", action="store_true", help="also every type at rates 0 to 1")
    parser.add_argument("--output", help="a JSON file for the results")


def evaluate(args: argparse.Namespace) -> None:
    """Scores a run on one split, prints the scores, and writes them to any `--output`."""
    # These two flags are short forms of the chosen split's settings.
    if args.missing_type is not None:
        args.overrides["config"][f"missing.{args.split}.type"] = args.missing_type
    if args.missing_rate is not None:
        args.overrides["config"][f"missing.{args.split}.rate"] = args.missing_rate
    overrides = arguments.config_overrides(args)
    from mmprompt_jax.cli import output
    from mmprompt_jax.evaluation import evaluate as evaluation
    from mmprompt_jax.evaluation import robustness
    from mmprompt_jax.runs import trained
    from mmprompt_jax.runs.folder import RunFolder
    from mmprompt_jax.runtime import processes

    if args.output:
        output.check_file(args.output, args.workdir)
        manifest = trained.read_manifest(RunFolder(args.workdir), overrides, args.trust_code)
        output.check_not_training_data(args.output, args.workdir, manifest.settings)
        output.check_suffix(args.output, [".json"])
    results = evaluation.evaluate(
        args.workdir,
        args.split,
        overrides,
        args.mask_seed,
        curve=args.curve,
        trust_code=args.trust_code,
    )
    _print_scores(results, args.split)
    if args.curve and processes.is_leader():
        print(f"\n{robustness.table(results['curves'][args.split], results['metric'])}")
    if args.output and processes.is_leader():
        target = RunFolder(args.output).path
        RunFolder(target.parent).write_json(target.name, results)


def _print_scores(results: dict[str, Any], split: str) -> None:
    """Prints the table of a split's scores, from only one process of a job on several hosts."""
    from mmprompt_jax.runtime import processes
    from mmprompt_jax.tasks import scoring

    if processes.is_leader():
        print(scoring.table(results, split))
