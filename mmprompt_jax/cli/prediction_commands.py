"""The commands that use a trained model: `predict`, `explain`, `embed`, `export` and `serve`."""

import argparse
import contextlib
import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmprompt_jax.cli import arguments
from mmprompt_jax.cli.arguments import MOVED_PATHS_HELP, Subparsers
from mmprompt_jax.errors import UserError

if TYPE_CHECKING:
    from mmprompt_jax.prediction.predictor import Predictor

_FEATURES_HELP = "audio=PATH,visual=PATH; by default beside the table"
_SPLIT_HELP = "only the rows whose split column says this"


def add_predict(commands: Subparsers) -> None:
    """Adds the command `predict` and its flags."""
    summary = "Classify the rows of a table, or one example."
    parser = arguments.add_command(commands, "predict", predict, summary, MOVED_PATHS_HELP)
    _add_flags_for_rows(parser)


def add_explain(commands: Subparsers) -> None:
    """Adds the command `explain` and its flags."""
    summary = "Predict, and say what each input did and which absent one is most worth collecting."
    parser = arguments.add_command(commands, "explain", explain, summary, MOVED_PATHS_HELP)
    _add_flags_for_rows(parser)


def _add_flags_for_rows(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `predict` and `explain` share."""
    arguments.add_workdir(parser)
    parser.add_argument("--input", help="a table with the run's input columns, and maybe id")
    parser.add_argument("--image", help="or the image of one example")
    parser.add_argument("--text", help="and/or its text")
    parser.add_argument(
        "--cell", action="append", metavar="COLUMN=VALUE", help="and/or any other of its cells"
    )
    parser.add_argument("--features", help=_FEATURES_HELP)
    parser.add_argument("--choice", action="append", help="one of an example's candidate answers")
    parser.add_argument("--output", help="the .csv, .jsonl or .parquet file to write")
    parser.add_argument("--split", help=_SPLIT_HELP)
    coverage_help = "such as 0.9: add a set of classes, or an interval, that is right so often"
    parser.add_argument("--coverage", type=_share, help=coverage_help)


def _share(text: str) -> float:
    """Returns the value of `--coverage`, so that a mistake is reported before the model loads."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number between 0 and 1, such as 0.9, not {text!r}")


def predict(args: argparse.Namespace) -> None:
    """Writes the predictions for a table to a file, or prints those for one example."""
    _answer_rows(args, explain=False)


def explain(args: argparse.Namespace) -> None:
    """Does what `predict` does, and adds each input's effect and each absent input's gain."""
    _answer_rows(args, explain=True)


def _answer_rows(args: argparse.Namespace, explain: bool) -> None:
    """Predicts or explains the table or the one example that the flags give."""
    _check_table_or_example(args)
    cells = _parse_cells(args.cell or ())
    if args.input and not args.output:
        raise UserError("Say where the predictions go, with --output=FILE.csv.")
    from mmprompt_jax.prediction import prediction_files, prediction_table

    input_paths = [args.input, args.image, *cells.values()]
    model = _check_output_and_load_model(args, input_paths, prediction_files.SUFFIXES)
    if args.input:
        prediction_table.predict_table(
            model, args.input, args.output, args.split, args.features, args.coverage, explain
        )
    else:
        answer = prediction_table.predict_one(
            model,
            args.image,
            args.text,
            args.output,
            args.features,
            args.choice,
            cells,
            args.coverage,
            explain,
        )
        print(answer)


def _check_table_or_example(args: argparse.Namespace) -> None:
    """Raises a UserError if the flags give both a table and an example, or neither."""
    has_example = args.image is not None or args.text is not None or args.choice or args.cell
    has_both = args.input and has_example
    # --features can go with a table, and can also be all that one example has.
    has_neither = not (args.input or has_example or args.features)
    if has_both or has_neither:
        raise UserError(
            "Give either --input=TABLE, or one example with --image=FILE, --text=TEXT, "
            "--cell=COLUMN=VALUE or --features."
        )


def _parse_cells(texts: Sequence[str]) -> dict[str, str]:
    """Returns the values of the `--cell=COLUMN=VALUE` flags by their columns."""
    cells: dict[str, str] = {}
    for text in texts:
        column, equals, value = text.partition("=")
        if not equals or column in cells:
            raise UserError("Write each --cell as COLUMN=VALUE, and give each column once.")
        cells[column] = value
    return cells


def add_embed(commands: Subparsers) -> None:
    """Adds the command `embed` and its flags."""
    summary = "Write what the head reads for each row of a table, as the arrays ids and embeddings."
    parser = arguments.add_command(commands, "embed", embed, summary, MOVED_PATHS_HELP)
    arguments.add_workdir(parser)
    parser.add_argument("--input", required=True, help="a table, as for predict")
    parser.add_argument("--output", required=True, help="the .npz file to write")
    parser.add_argument("--features", help=_FEATURES_HELP)
    parser.add_argument("--split", help=_SPLIT_HELP)


def embed(args: argparse.Namespace) -> None:
    """Writes the vector that the head classifies, for each row of a table, to an .npz file."""
    model = _check_output_and_load_model(args, input_paths=[args.input], suffixes=[".npz"])
    from mmprompt_jax.prediction import prediction_table

    prediction_table.embed_table(model, args.input, args.output, args.split, args.features)


def _check_output_and_load_model(
    args: argparse.Namespace, input_paths: Sequence[str | None], suffixes: Sequence[str]
) -> "Predictor":
    """Checks that the file in `--output` may be written, and returns the model in `--workdir`.

    Args:
        args: The flags of `predict`, `explain` or `embed`.
        input_paths: The values of the flags that may name a file to read, besides `--features`.
            A flag that was not given is None.
        suffixes: The formats that the command can write.
    """
    from data_pipelines.settings import feature_locations
    from mmprompt_jax.cli import output
    from mmprompt_jax.prediction import opening

    if args.output is not None:
        feature_paths = feature_locations(args.features or "").values()
        inputs = [path for path in (*input_paths, *feature_paths) if path]
        output.check_file(args.output, args.workdir, inputs)
        output.check_suffix(args.output, suffixes)
    model = opening.load(args.workdir, arguments.config_overrides(args), args.trust_code)
    if args.output and model.settings:  # An export does not say what it was trained on.
        output.check_not_training_data(args.output, args.workdir, model.settings)
    return model


def add_export(commands: Subparsers) -> None:
    """Adds the command `export` and its flags."""
    summary = "Write a folder that predicts by itself, and that predict and serve take for a run."
    parser = arguments.add_command(commands, "export", export, summary, MOVED_PATHS_HELP)
    arguments.add_workdir(parser)
    parser.add_argument("--output", required=True, help="a new or empty folder")
    parser.add_argument(
        "--keep-rows", action="store_true", help="export even a model that holds training rows"
    )
    parser.add_argument(
        "--format", choices=("jax", "onnx"), default="jax", help="onnx runs in ONNX Runtime"
    )
    parser.add_argument(
        "--int8", action="store_true", help="quantise an ONNX export's encoders, and score that"
    )


def export(args: argparse.Namespace) -> None:
    """Exports a run to a new folder, and prints how closely the export's predictions match."""
    overrides = arguments.config_overrides(args)
    from mmprompt_jax.exporting import export as exporting

    report = exporting.export(
        args.workdir,
        args.output,
        overrides,
        args.trust_code,
        args.keep_rows,
        args.format,
        args.int8,
    )
    closeness = f"within {report.difference:.1e} of the run"
    if report.int8_score:
        print(f"Wrote {args.output}. On made-up rows it was {closeness} before quantising.")
        print(report.int8_score)
    else:
        print(f"Wrote {args.output}. On made-up rows it is {closeness}.")


def add_serve(commands: Subparsers) -> None:
    """Adds the command `serve` and its flags."""
    summary = "Answer predictions over HTTP, with a page to try the model on."
    parser = arguments.add_command(commands, "serve", serve, summary, MOVED_PATHS_HELP)
    arguments.add_workdir(parser)
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--max-body-mb", type=float, default=32, help="a larger body gets 413")
    parser.add_argument("--max-requests", type=int, default=64, help="more at once get 503")
    parser.add_argument("--max-megapixels", type=float, default=64, help="a larger image gets 413")
    memory_help = "for all requests together, beside the model; those that do not fit wait"
    parser.add_argument("--max-memory-mb", type=float, default=2000, help=memory_help)


def serve(args: argparse.Namespace) -> None:
    """Loads a run or an export, and answers HTTP requests for predictions until it is stopped."""
    if not all(importlib.util.find_spec(package) for package in ("starlette", "uvicorn")):
        raise UserError("Serving needs: pip install 'mmprompt-jax[serve]'")
    is_port_valid = 0 <= args.port < 2**16
    limits_in_millions = args.max_body_mb, args.max_megapixels, args.max_memory_mb
    are_limits_valid = (
        all(0 < limit < 10**6 for limit in limits_in_millions) and args.max_requests > 0
    )
    if not (is_port_valid and are_limits_valid):
        raise UserError("--port is from 0 to 65535, and the limits must be above 0.")
    from mmprompt_jax.prediction import opening, protocol, server

    limits = protocol.Limits(
        body_bytes=round(args.max_body_mb * 10**6),
        requests=args.max_requests,
        pixels=round(args.max_megapixels * 10**6),
        memory_bytes=round(args.max_memory_mb * 10**6),
    )
    # Listening comes first, so that a port in use is reported before the wait for the model.
    with server.listen(args.host, args.port) as listener:
        model = opening.load(args.workdir, arguments.config_overrides(args), args.trust_code)
        server.Server(model, limits).serve_on(listener)
