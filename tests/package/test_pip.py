import shutil
import subprocess
import sys
from pathlib import Path

import pytest

IS_INSTALLED = """
import importlib.metadata, importlib.util, pathlib, sys
import reckv

assert importlib.util.find_spec("torch") is None
assert reckv.__version__ == importlib.metadata.version("reckv")
package = pathlib.Path(reckv.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
"""

RANK = """
import reckv

model = reckv.Model("model")
request = {"items": range(200), "candidates": [5, 6]}
cache = reckv.KvCache(model)
for _ in range(2):
    [answer] = model.forward_with_kvcache([request], cache)
print(answer.logits.shape, answer.tokens["gpu"])
"""


@pytest.mark.parametrize("way", ["wheel", "folder", "git"])
def test_pip_install(way, root, repository, run, check_programs, model, tmp_path):
    [wheel] = (root / "build/wheels").glob("*.whl")
    source = {"wheel": wheel, "folder": ".", "git": f"git+{repository}"}[way]
    # The wheel has CUDA if there is a toolkit. These save the time of looking for it.
    settings = ["--config-settings=cmake.define.RECKV_CUDA=OFF"] * (way != "wheel")
    bin = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "--without-pip", bin.parent)
    pip = [sys.executable, "-m", "pip", "--python", bin / "python"]
    run(*pip, "install", "--no-compile", *settings, source, cwd=root)

    assert run(bin / "python", "-I", "-c", IS_INSTALLED + RANK, cwd=model.parent) == "(2, 1) 192\n"
    check_programs(bin)
    command = [bin / "reckv-import", "iter1", "--gin", "a.gin", "--output", "out"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and "torch is not installed; run: pip install" in done.stderr


# What any Debian with Python has. None of RecKV's build packages is among them.
BASE_PACKAGES = ["libc6", "libgcc-s1", "libstdc++6", "zlib1g", "libexpat1", "libffi8"]


def make_bare_root(run, folder):
    version = "python{}.{}".format(*sys.version_info)
    packages = [
        *BASE_PACKAGES,
        f"{version}-minimal",
        f"lib{version}-minimal",
        f"lib{version}-stdlib",
    ]
    listed = subprocess.run(["dpkg", "--listfiles", *packages], capture_output=True, text=True)
    if listed.returncode != 0:
        pytest.skip(f"Debian's {version} is not installed")
    for path in map(Path, listed.stdout.splitlines()):
        if path.is_file() and not path.is_relative_to("/usr/share"):
            copy = folder / path.relative_to("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    for mount in "dev", "proc", "tmp":
        (folder / mount).mkdir()
    return f"/usr/bin/{version}"


def test_the_wheel_runs_in_a_root_without_the_build_packages(root, run, model, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "mount", "--rbind", "/proc", tmp_path]).returncode != 0:
        pytest.skip("this system allows no mount namespace")
    python = make_bare_root(run, tmp_path)
    assert not [
        *tmp_path.rglob("libabsl*"),
        *tmp_path.rglob("liburing*"),
        *tmp_path.rglob("libssl*"),
    ]
    [wheel] = (root / "build/wheels").glob("*manylinux*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--prefix",
        tmp_path / "opt",
        wheel,
        "--ignore-installed",
    )
    [packages] = (tmp_path / "opt").glob("lib/*/site-packages")
    enter = 'mount --rbind /proc proc && mount --rbind /dev dev && exec unshare --root=. "$@"'

    def inside(*command, **options):
        path = f"PYTHONPATH=/{packages.relative_to(tmp_path)}"
        return run(
            "env", path, *unshare, "sh", "-c", enter, "-", python, *command, cwd=tmp_path, **options
        )

    assert inside("-c", RANK) == "(2, 1) 192\n"
    # The wheel's programs are Python scripts that start the real ones.
    programs = packages.relative_to(tmp_path) / "reckv.scripts"
    start = ["-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"]
    request = '{"user": 7, "items": [10, 11], "candidates": [5]}\n'
    assert "logits" in inside(
        *start, programs / "reckv", "score", "--model-dir", "model", input=request
    )
    assert "--grpc-port" in inside(*start, programs / "reckv", "serve", "--help")
    flags = ["--model-dir=model", "--scenarios=ssd_hit", "--history-len=256", "--only-onboard"]
    assert "ssd_hit" in inside(*start, programs / "flexkv_bench", *flags)
