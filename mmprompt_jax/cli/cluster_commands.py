"""The `cluster` command line."""

import argparse
import re
import shlex
from collections.abc import Callable

from data_pipelines.errors import UserError
from mmprompt_jax.cluster import bundle, jobs, known_clusters, submit, tpu, watch
from mmprompt_jax.cluster.known_clusters import Cluster, Slice
from mmprompt_jax.cluster.remote import Workers
from mmprompt_jax.cluster.shell import Shell

Action = Callable[[Shell, argparse.Namespace], int | None]


def _create(shell: Shell, args: argparse.Namespace) -> None:
    """Create a Cloud TPU slice and wait until it is ready."""
    known_clusters.check_unused(args.name)
    request = tpu.request_flags(args.tpu, args.runtime_version)
    request += [flag for flag in args.gcloud_flag if flag != "--spot"]
    spot = args.spot or "--spot" in args.gcloud_flag
    tpu_slice = Slice(args.project, args.zone, args.internal_ip, spot, request)
    cluster = Cluster(args.name, "tpu", slice=tpu_slice)
    tpu.create(shell, cluster)
    cluster = tpu.wait_until_ready(shell, cluster)
    shell.say(f"The {tpu.describe(cluster)} is ready; workers: {cluster.worker_count}.")


def _add(shell: Shell, args: argparse.Namespace) -> None:
    """Name a list of SSH hosts, or a TPU slice that already exists."""
    known_clusters.check_unused(args.name)
    if args.hosts and args.accelerator and not (args.project or args.zone):
        hosts = args.hosts.replace(",", " ").split()
        if not hosts or not all(re.fullmatch(r"\w[\w.@:/%-]*", host) for host in hosts):
            raise UserError(f"--hosts takes [USER@]HOST,[USER@]HOST,..., not {args.hosts!r}.")
        cluster = Cluster(args.name, args.accelerator, len(hosts), hosts)
    elif args.project and args.zone and not args.hosts:
        cluster = tpu.adopt(shell, args.name, Slice(args.project, args.zone, args.internal_ip))
    else:
        raise UserError("Give --hosts and --accelerator, or the --project and --zone of a slice.")
    if not shell.dry_run:
        known_clusters.save(cluster)
    shell.say(f"Added {cluster.name}; workers: {cluster.worker_count}.")


def _start(shell: Shell, args: argparse.Namespace) -> None:
    """Send the code, install it, and leave `train` or `sweep` running on every worker."""
    cluster = known_clusters.load(args.name)
    job, files = jobs.parse(args.job, args.env, args.python, args.coordinator, args.split_grid)
    submit.start(shell, cluster, job, bundle.pack(cluster.accelerator, files))


def _status(shell: Shell, args: argparse.Namespace) -> int:
    """Show the slice, each worker, and the error of the first worker that failed."""
    cluster = known_clusters.load(args.name)
    if cluster.slice:
        found = tpu.inspect(shell, cluster)
        shell.say(f"The {tpu.describe(cluster)} is {found}.")
        if found.phase == "preempted":
            shell.say(f"`cluster resubmit {cluster.name}` replaces it and resumes the job.")
        if found.phase != "ready":
            return int(found.phase != "pending")
    workers = Workers(shell, cluster)
    reports = watch.survey(workers)
    state = watch.job_state(workers, reports)
    if cluster.job:
        shell.say(f"Job ({state}): {shlex.join(cluster.job.arguments)}")
    shell.say(watch.table(workers, reports))
    if any(entry.state == "failed" for entry in reports):
        shell.say(watch.first_failure(workers, reports))
    if reason := watch.first_unreachable(reports):
        shell.say(reason)
    return int(any(entry.state in ("failed", "preempted", "unreachable") for entry in reports))


def _logs(shell: Shell, args: argparse.Namespace) -> None:
    """Print the job's output."""
    workers = Workers(shell, known_clusters.load(args.name))
    if args.worker is not None and args.worker not in workers.indices:
        raise UserError(f"{args.name} has workers 0 to {workers.indices[-1]}, not {args.worker}.")
    indices = workers.indices if args.worker is None else [args.worker]
    watch.print_logs(workers, indices, args.lines, args.follow)


def _wait(shell: Shell, args: argparse.Namespace) -> None:
    """Wait for the job to end, and resubmit it after preemptions if asked to."""
    submit.wait(shell, args.name, args.resubmit)


def _stop(shell: Shell, args: argparse.Namespace) -> None:
    """Have the job save a checkpoint and end."""
    cluster = known_clusters.load(args.name)
    watch.stop(Workers(shell, cluster), args.force, args.timeout)
    shell.say(f"Nothing runs on {cluster.name}." + " It is still billed." * bool(cluster.slice))


def _resubmit(shell: Shell, args: argparse.Namespace) -> None:
    """Resume the latest job with the same code, replacing a preempted slice."""
    submit.resubmit(shell, known_clusters.load(args.name))


def _delete(shell: Shell, args: argparse.Namespace) -> None:
    """Delete a slice made by `create`. What `add` named is only forgotten."""
    cluster = known_clusters.load(args.name)
    if cluster.slice and cluster.slice.request:
        question = f"Delete the {tpu.describe(cluster)}, with any running job and its disks?"
        if cluster.job and not jobs.is_remote(cluster.job.workdir):
            question += f" {cluster.job.workdir} is lost unless it is on network storage."
        shell.confirm(question)
        tpu.delete(shell, cluster)
        outcome = f"Deleted the {tpu.describe(cluster)}."
    else:
        if any(entry.state in watch.ACTIVE for entry in watch.survey(Workers(shell, cluster))):
            raise UserError(f"A job is still running. End it with `cluster stop {cluster.name}`.")
        outcome = f"Forgot {cluster.name}. Its machines stay, as does ~/.mmprompt on them."
    if not shell.dry_run:
        known_clusters.forget(cluster.name)
    shell.say(outcome)


def _list(_shell: Shell, _args: argparse.Namespace) -> None:
    """List the clusters that this machine knows."""
    for cluster in map(known_clusters.load, known_clusters.names()):
        place = tpu.describe(cluster) if cluster.slice else ", ".join(cluster.hosts)
        print(f"{cluster.name}: {place}")


def _at_least(least: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return kind(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    parser.set_defaults(dry_run=False, yes=False, interval=Shell.poll_seconds)

    def add(name: str, action: Action, *, asks: bool = False) -> Callable[..., object]:
        sub = actions.add_parser(
            name, help=action.__doc__, description=action.__doc__, allow_abbrev=False
        )
        sub.set_defaults(cluster_action=action)
        if action is not _list:
            sub.add_argument("name", help="the cluster")
            sub.add_argument("--dry-run", action="store_true", help="print commands, run none")
            sub.add_argument(
                "--interval",
                type=_at_least(0.01, float),
                default=Shell.poll_seconds,
                metavar="SECONDS",
                help="between polls while waiting (default: %(default)s)",
            )
        if asks:
            sub.add_argument("--yes", action="store_true", help="agree to create or delete a slice")
        return sub.add_argument

    internal_ip = "reach a slice by its internal addresses"
    flag = add("create", _create, asks=True)
    flag("--tpu", required=True, metavar="TYPE", help="such as v5litepod-16 or v6e-256")
    flag("--project", required=True, help="the Google Cloud project that pays")
    flag("--zone", required=True, help="such as us-west4-a")
    flag("--spot", action="store_true", help="cheaper capacity that can be preempted")
    flag("--runtime-version", help="the VM image (default: the one for the type)")
    flag("--internal-ip", action="store_true", help=internal_ip)
    flag(
        "--gcloud-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for `queued-resources create`, as in --gcloud-flag=--reserved; may be repeated",
    )

    flag = add("add", _add)
    flag("--hosts", metavar="HOST,...", help="as `ssh` takes them")
    flag("--accelerator", choices=["cuda", "cuda12", "tpu", "cpu"], help="which JAX to install")
    flag("--project", help="of the slice with this name")
    flag("--zone", help="of the slice with this name")
    flag("--internal-ip", action="store_true", help=internal_ip)

    flag = add("start", _start)
    flag("job", nargs="+", help="after `--`: train or sweep, with its flags")
    flag(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable for the job, by default with this machine's value; may be repeated",
    )
    flag("--python", default="", help="an interpreter on the hosts that has the dependencies")
    flag("--coordinator", default="", metavar="ADDRESS:PORT", help="where worker 0 listens")
    flag("--split-grid", action="store_true", help="give each host its own cells of a sweep")

    add("status", _status)

    flag = add("logs", _logs)
    flag("--follow", "-f", action="store_true", help="go on until the job ends")
    flag("--worker", type=int, help="only this one (default: all)")
    flag("--lines", type=_at_least(1), default=40, help="from each log (default: %(default)s)")

    flag = add("wait", _wait, asks=True)
    flag("--resubmit", type=_at_least(0), default=0, metavar="N", help="after up to N preemptions")

    flag = add("stop", _stop)
    flag("--force", action="store_true", help="kill the job without a last checkpoint")
    flag("--timeout", type=float, default=180, metavar="SECONDS", help="(default: %(default)s)")

    add("resubmit", _resubmit, asks=True)
    add("delete", _delete, asks=True)
    add("list", _list)


def run(args: argparse.Namespace) -> int:
    try:
        return args.cluster_action(Shell(args.dry_run, args.yes, args.interval), args) or 0
    except KeyboardInterrupt:
        print("\nInterrupted. Slices and jobs carry on: see `cluster status`.")
        return 130
