"""Runs the snippets of the manual as they are printed, from the root of the checkout."""

import json
import re
import sys

import pytest

PAGES = ["README.md", "docs/embedding.md", "docs/engine.md", "docs/migrating.md"]


def snippets(root, page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (root / page).read_text(), re.M | re.S)


@pytest.mark.parametrize("page", PAGES)
def test_python_snippets(page, root, run):
    """A page's snippets are one program, in which each may use the names of those above it."""
    found = snippets(root, page, "python")
    assert found
    run(sys.executable, "-W", "error::SyntaxWarning", "-c", "\n".join(found), cwd=root)


def test_the_tutorial_hits_where_it_says(root, run, tmp_path):
    (tmp_path / "build").mkdir()
    for folder in "build/bin", "tests":
        (tmp_path / folder).symlink_to(root / folder)
    twice, with_ssd = snippets(root, "docs/tutorial.md", "sh")
    answers = run("bash", "-ec", twice + with_ssd + with_ssd, cwd=tmp_path).splitlines()
    tokens = [json.loads(answer)["tokens"] for answer in answers]
    assert [(one["gpu"], one["ssd"]) for one in tokens] == [(0, 0), (192, 0), (0, 0), (0, 192)]


def test_links_lead_somewhere(root):
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_the_readme_lists_every_page(root):
    index = (root / "README.md").read_text().partition("## Documentation")[2]
    pages = [page.relative_to(root) for page in root.glob("docs/**/*.md")]
    assert pages and not [page for page in pages if f"]({page})" not in index]


def test_cpp_snippets(root, prefix, run, cmake, tmp_path):
    """Each is a whole program, and is built by the CMake snippet of docs/embedding.md."""
    programs = [snippet for page in PAGES for snippet in snippets(root, page, "cpp")]
    assert len(programs) >= 2
    project = "cmake_minimum_required(VERSION 3.25)\nproject(snippet CXX)\n"
    lists = project + snippets(root, "docs/embedding.md", "cmake")[0]
    for program in programs:
        library = "reckv::engine" if "reckv/engine.h" in program else "reckv::hstu"
        (tmp_path / "CMakeLists.txt").write_text(lists.replace("reckv::hstu", library))
        (tmp_path / "main.cc").write_text(program)
        tree = cmake(tmp_path, tmp_path / "build", CMAKE_PREFIX_PATH=prefix)
        assert run(tree / "service", cwd=root)
