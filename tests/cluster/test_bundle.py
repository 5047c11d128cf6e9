import io
import shutil
import subprocess
import zipfile

import pytest

from mmprompt_jax.cluster import bundle, jobs

PYPROJECT = """
[project]
dependencies = ["jax>=0.10", "etils[epath]"]
[project.optional-dependencies]
tpu = ["jax[tpu]"]
dev = ["pytest"]
"""
METADATA = """Name: mmprompt-jax
Version: 0.1.0
Requires-Dist: jax>=0.10
Requires-Dist: tensorflow-cpu; platform_machine == 'x86_64'
Requires-Dist: jax[tpu]; extra == 'tpu'
Requires-Dist: pytest; extra == 'dev'
"""
CODE = ["mmprompt_jax/cli.py", "data_pipelines/errors.py"]
LISTS = ["requirements.txt", "constraints.txt", "python-version"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "ROOT", tmp_path)
    return tmp_path


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def packed(config=None):
    archive = zipfile.ZipFile(io.BytesIO(bundle.pack("tpu", config)))
    return {name: archive.read(name).decode() for name in archive.namelist()}


def test_a_checkout_sends_its_code_and_nothing_private(root):
    private = [
        *(".env", "key.json", "notes.py", "runs/one/results.csv", ".venv/lib/site.py"),
        *(".git/config", "configs/service-account.json", "configs/token.txt"),
        *("mmprompt_jax/.env", "mmprompt_jax/id_rsa", "mmprompt_jax/.venv/site.py"),
        "data_pipelines/patients.csv",
    ]
    write(root, dict.fromkeys(private, "SECRET"))
    write(root, dict.fromkeys([*CODE, "launch.py", "configs/demo.py"], "code"))
    pins = "--index-url https://me:SECRET@example.com\n-e .\njax==0.10.2  # Why.\n"
    pins += "numpy==2.4.6 ; python_version < '3.12' \\\n  --hash=sha256:00\n"
    write(root, {"pyproject.toml": PYPROJECT, "requirements.txt": pins})

    files = packed(root / "configs" / "demo.py")
    assert set(files) == {*CODE, *LISTS, "mmprompt_jax/configs/demo.py"}
    assert "SECRET" not in "".join(files.values())
    assert files["requirements.txt"].splitlines() == ["jax>=0.10", "etils[epath]", "jax[tpu]"]
    assert files["constraints.txt"] == "jax==0.10.2\nnumpy==2.4.6 ; python_version < '3.12'"


def test_an_installed_wheel_sends_itself_and_the_users_config(root):
    write(root, dict.fromkeys([*CODE, "mmprompt_jax/configs/demo.py", "jax/__init__.py"], "code"))
    write(root, {"work/mine.py": "mine", "work/secrets.py": "SECRET"})
    write(root, {"mmprompt_jax-0.1.0.dist-info/METADATA": METADATA})
    write(root, {"jax-0.10.2.dist-info/METADATA": "Name: jax\nVersion: 0.10.2\n"})

    files = packed(root / "work" / "mine.py")
    assert set(files) == {*CODE, *LISTS, "mmprompt_jax/configs/demo.py", "config/mine.py"}
    assert files["requirements.txt"].splitlines() == [
        "jax>=0.10",
        "tensorflow-cpu; platform_machine == 'x86_64'",
        "jax[tpu]",
    ]
    assert files["constraints.txt"] == "jax==0.10.2"
    job, config = jobs.parse(["train", "--config=demo", "--workdir=w"], [], "", "", False)
    assert config is None and "--config=demo" in jobs.worker_command(job, "folder", 0, 1)


@pytest.mark.skipif(
    not (shutil.which("git") and (bundle.ROOT / ".git").exists()), reason="needs a git checkout"
)
def test_every_tracked_file_of_the_packages_is_sent():
    command = ["git", "ls-files", "-z", "mmprompt_jax", "data_pipelines", "configs"]
    names = subprocess.check_output(command, cwd=bundle.ROOT, text=True).split("\0")[:-1]
    assert names
    assert {bundle.ROOT / name for name in names} <= set(bundle.package_files().values())
