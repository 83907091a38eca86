"""The docs say what the product does."""

import json
import re

import jsonschema
import pytest

import ncuan
import nsysan
from docs.examples import PAGES as DOCS
from docs.examples import (
    enter_temporary_directory,
    list_examples,
    refresh_output,
    run_command,
    split_command,
    split_excerpts,
)
from docs.reference import GENERATED
from nscommon.result import render_document
from nscommon.schema import SCHEMA
from tests.resources import FIXTURES, ROOT, require_package

REFRESH = "run: python docs/generate.py"
VALIDATOR = jsonschema.Draft202012Validator(
    json.loads((ROOT / "docs" / "result.schema.json").read_text())
)


def iter_code_blocks(language):
    for path in DOCS:
        yield from re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def checkout():
    with enter_temporary_directory():
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", [*filter(list_examples, DOCS)], ids=lambda page: page.name)
def test_examples_print_what_is_shown_and_follow_the_json_schema(page, monkeypatch):
    results = []

    def render_and_keep(document, form):
        results.append(json.loads(render_document(document, "json")))
        return render_document(document, form)

    monkeypatch.setattr("nscommon.result.render_document", render_and_keep)
    for command, shown in list_examples(page):
        arguments = split_command(command)
        if any(word.endswith(".ncu-rep") for word in arguments):
            require_package("ncu_report")
        printed = " ".join(run_command(arguments).split())
        assert split_excerpts(shown), REFRESH
        for excerpt in split_excerpts(shown):
            assert " ".join(excerpt.split()) in printed, REFRESH
        assert results or arguments[1] in ("export", "samples")
    for result in results:
        VALIDATOR.validate(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATED)
def test_generated_pages_are_current(name):
    assert (ROOT / "docs" / name).read_text("utf-8") == GENERATED[name](), REFRESH


def test_refreshing_follows_new_wording_and_marks_what_is_cut():
    printed = "Title\n\nA step takes 9 ms in\nall.\n\nA table\n\n1. Fix the loader now\n\nEnd\n"
    shown = "A step takes 8 ms in all.\n…\n1. Fix the loader\n"
    fresh = "A step takes 9 ms in\nall.\n…\n1. Fix the loader now\n…\n"
    assert refresh_output(shown, printed) == refresh_output(fresh, printed) == fresh


def test_every_command_has_a_documented_example():
    commands = re.findall(r"^## (.*)", GENERATED["commands.md"](), re.MULTILINE)
    shown = [command for page in DOCS for command, _ in list_examples(page)]
    # These run the reader's own program, so their examples have no output to check.
    shown += [block for block in iter_code_blocks("sh") if re.match(r"\w+ (record|tune) ", block)]
    commands.remove("nsysan cache")  # It prints a directory, which differs by machine.
    assert [name for name in commands if not any(line.startswith(name) for line in shown)] == []


@pytest.mark.slow
def test_the_json_schema_refuses_a_result_that_lacks_a_contract_key():
    result = nsysan.idle(nsysan.load(FIXTURES / "nsys" / "first_launch.sqlite.xz")).to_dict()
    assert VALIDATOR.is_valid(result)
    del result["devices"][0]["causes"]["startup"]
    assert not VALIDATOR.is_valid(result)


@pytest.mark.slow
@pytest.mark.usefixtures("checkout")
def test_documented_python_runs():
    examples = list(iter_code_blocks("python"))
    assert examples
    for example in examples:
        exec(example, {"__name__": "example"})


def test_links_resolve():
    for path in DOCS:
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", path.read_text("utf-8")):
            target = path.parent / name if name else path
            assert target.exists(), (path.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (path.name, name, anchor)


def test_the_docs_list_every_public_name_and_column():
    api, schema = (
        (ROOT / "docs" / f"{name}.md").read_text("utf-8") for name in ("python", "schema")
    )
    for package_ in (nsysan, ncuan):
        for name in package_.__all__:
            assert getattr(package_, name)
            assert re.search(rf"[`.]{name}\b", api), name
    for frame, columns in SCHEMA.items():
        assert not [name for name in (frame, *columns) if f"`{name}`" not in schema]


@pytest.mark.usefixtures("checkout")
def test_the_skills_sql_sums_the_kernels_of_an_export():
    [query] = iter_code_blocks("sql")
    nsysan.export(FIXTURES / "nsys/idle.sqlite.xz", "frames")
    rows = require_package("duckdb").sql(query).fetchall()
    assert (rows[0][0].startswith("spin"), sum(row[1] for row in rows)) == (True, 3058)


@pytest.mark.slow
def test_the_skills_table_has_commands_that_run():
    inputs = {
        "PROFILE": "nsys/leak.sqlite.xz",
        "DIRECTORY": "ranks/rank[01].*",
        "COUNTERS": "ncu/flops.raw.csv",
    }
    skill = (ROOT / "skills/nsysan/SKILL.md").read_text("utf-8")
    commands = re.findall(r"\| `(.*)` \|", skill)
    assert commands
    for arguments in map(split_command, commands):
        if "COMMAND" in arguments:  # It would run a program, so only the command's name is checked.
            assert run_command([*arguments[:2], "--help"])
        else:
            paths = [str(FIXTURES / inputs[a]) if a in inputs else a for a in arguments]
            assert json.loads(run_command([*paths, "--format", "json"]))["verdict"]
