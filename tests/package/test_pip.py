import subprocess
import sys

import pytest

SCRIPT = """
import importlib.metadata, importlib.util, pathlib, sys
import reckv

assert importlib.util.find_spec("torch") is None
assert reckv.__version__ == importlib.metadata.version("reckv")
package = pathlib.Path(reckv.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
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

    assert run(bin / "python", "-I", "-c", SCRIPT, cwd=model.parent) == "(2, 1) 192\n"
    check_programs(bin)
    command = [bin / "reckv-import", "iter1", "--gin", "a.gin", "--output", "out"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 1 and "torch is not installed; run: pip install" in done.stderr
