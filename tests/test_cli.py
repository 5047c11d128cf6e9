import subprocess
import sys

import pytest

from mmprompt_jax.cli import main
from tests import tiny


def test_help_imports_nothing_heavy():
    heavy = {"jax", "numpy", "tensorflow", "transformers", "ml_collections", "matplotlib"}
    program = (
        "import sys, mmprompt_jax.cli.main as c; c.make_parser().format_help(); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tiny.ROOT, text=True)
    assert "mmprompt_jax.cli.commands" in output.split() and not heavy & set(output.split())


def test_a_mistake_gets_one_line_and_no_traceback(tmp_path):
    done = tiny.launch("train", "--config=demo", f"--workdir={tmp_path}", "--config.sed", "1")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "error: There is no setting 'sed'. Did you mean 'seed'?\n"


@pytest.mark.parametrize(
    ("flag", "message"), [("--seed=1", "--config.seed=VALUE"), ("--config.seed", "needs a value")]
)
def test_malformed_flags_are_explained(flag, message, capsys):
    with pytest.raises(SystemExit):
        main.run(["train", "--config=demo", "--workdir=unused", flag])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("cells", [["--cell=price"], ["--cell=price=1", "--cell=price=2"]])
def test_no_cell_is_dropped_in_silence(cells, capsys):
    assert main.run(["predict", "--workdir=unused", "--text=a", *cells]) == 1
    assert "COLUMN=VALUE, and give each column once" in capsys.readouterr().err
