import json
import re
import shutil

import pytest

# Four users visit eight times, with 256 tokens and then 5 more each time: never a whole new page.
SERVED = f"32 requests: {4 * 7 * 256} history tokens reused, {4 * (256 + 5 * 28)} computed\n"


def files_of(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_the_installed_programs_run(prefix, check_programs):
    check_programs(prefix / "bin")


def test_the_package_names_no_place_that_it_was_built_or_installed_in(prefix, root):
    texts = [path.read_text() for path in prefix.rglob("*.cmake")]
    assert texts and not any(str(root) in t or str(prefix.parent) in t for t in texts)
    public = {name for name in files_of(root / "include") if "/internal/" not in name}
    assert files_of(prefix / "include") == public


def test_the_ranker_example(prefix, root, run, cmake, model, tmp_path):
    source = shutil.copytree(root / "examples/ranker", tmp_path / "source")
    tree = cmake(source, tmp_path / "build", CMAKE_PREFIX_PATH=prefix)
    assert run(tree / "ranker", model) == SERVED


def test_the_archive_serves_own_attention_without_the_ranker(prefix, root, run, cmake, tmp_path):
    run("cpack", "--config", root / "build/CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    [archive] = tmp_path.glob("reckv-*.tar.gz")
    run("tar", "-xf", archive, "-C", tmp_path)
    unpacked = tmp_path / archive.name.removesuffix(".tar.gz")
    assert files_of(unpacked) == files_of(prefix)

    for path in [*unpacked.rglob("*hstu*"), *unpacked.rglob("*cuda_backend*")]:
        path.unlink()
    source = shutil.copytree(root / "examples/own_attention", tmp_path / "source")
    tree = cmake(source, tmp_path / "build", CMAKE_PREFIX_PATH=unpacked)
    cold, score, warm, same_score = run(tree / "own_attention").splitlines()
    assert (cold, warm) == ("computed 300 of 300 tokens", "computed 12 of 300 tokens")
    assert score == same_score and re.fullmatch(r"score -?[\d.]+", score)


@pytest.mark.parametrize("way", ["add_subdirectory", "FetchContent"])
def test_as_a_subproject(way, root, repository, run, cmake, model, tmp_path):
    # Between them they link with CUDA, where there is a toolkit, and without.
    settings = {"RECKV_GIT_URL": repository, "RECKV_CUDA": "OFF"}
    if way == "add_subdirectory":
        settings = {"RECKV_FOLDER": root}
    for package in "GTest", "benchmark", "CLI11", "Python":
        settings[f"CMAKE_DISABLE_FIND_PACKAGE_{package}"] = "ON"
    settings |= {"CMAKE_EXPORT_COMPILE_COMMANDS": "ON", "CMAKE_UNITY_BUILD": "ON"}
    tree = cmake(root / "tests/package/subproject", tmp_path / "build", **settings)
    assert run(tree / "ranker", model) == SERVED

    assert "Total Tests: 0" in run("ctest", "--show-only", cwd=tree)
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (tree / "CMakeCache.txt").read_text()
    commands = json.loads((tree / "compile_commands.json").read_text())
    [own] = [entry["command"] for entry in commands if "/ranker.dir/" in entry["command"]]
    flags = re.findall(r" (-[^oc]\S*)", own)
    assert [re.sub("-I.*/", "-I", flag) for flag in flags] == ["-Iinclude", "-std=gnu++20"]
    run("cmake", "--install", tree, "--prefix", tmp_path / "installed")
    assert not (tmp_path / "installed").exists()
