"""Every example's syntax, names and flags, whether it runs in the quick tests, in the slow ones or in neither."""

import ast
import builtins
import inspect
import re
import subprocess
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner
from torch.distributed import run as torchrun

from curate_train.cli.commands import TRAINERS
from curate_train.cli.compare import parse_compare
from curate_train.cli.options import parse_options
from docs import not_run, pages, stand_ins
from docs.pages import EXTRAS
from docs.reader import PROGRAMS

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
TARGETS = re.findall(r"(?m)^([\w-]+):", (pages.ROOT / "Makefile").read_text())


@each_page
def test_python_examples_import_what_they_use_and_pass_arguments_that_exist(page):
    known, ours = {*dir(builtins), *stand_ins.VARIABLES}, {}
    for block in pages.blocks(page):
        assert block.language in ("python", "yaml", *pages.SHELLS, *pages.PRINTED), block
        nodes = list(ast.walk(ast.parse(block.text, str(block)))) if block.language == "python" else []
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module in ("curate", "curate_train"):
                ours |= {
                    each.asname or each.name: getattr(import_module(node.module), each.name) for each in node.names
                }
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                known.add(node.id)
            known |= {getattr(node, field, None) for field in ("name", "asname")}
            known |= {node.arg} if isinstance(node, ast.arg) else set()
        for node in nodes:
            assert not isinstance(node, ast.Name) or node.id in known, f"{block}: {node.id} is not defined"
            if isinstance(node, ast.Call) and (called := ours.get(getattr(node.func, "id", None))):
                keywords = {each.arg: None for each in node.keywords if each.arg}
                inspect.signature(called.__init__ if inspect.isclass(called) else called).bind_partial(**keywords)


def _check_ours(program, name, *arguments):
    if program == "curate-train" and name in TRAINERS:
        parse_options(name, TRAINERS[name], arguments)
    elif (program, name) == ("curate-train", "compare"):
        parse_compare("", arguments)
    elif not name.startswith("-"):
        command = PROGRAMS[program].commands[name]
        _, left_over, _ = command.make_parser(command.context_class(command)).parse_args(list(arguments))
        assert not left_over


def _check_other(program, *arguments):
    if program == "make":
        assert set(arguments) <= set(TARGETS)
    elif program == "srun":
        _check_other(*arguments[arguments.index("torchrun") :])
    elif program == "torchrun":
        parsed = torchrun.get_args_parser().parse_args(arguments)
        assert parsed.module and parsed.training_script == "curate_train"
        _check_ours("curate-train", *parsed.training_script_args)
    elif program == "python":
        source = (pages.ROOT / arguments[0]).read_text()
        for flag in re.findall(r"(?<!\S)--([\w-]+)", " ".join(arguments)):
            assert flag in source or flag.replace("-", "_") in source, flag


@each_page
def test_commands_have_the_flags_that_they_are_given(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in pages.blocks(page):
        if block.file_name:
            Path(block.file_name).write_text(block.text)
        for command in pages.commands(block):
            subprocess.run(["bash", "-n", "-c", command.text], check=True)
            if (program := not_run.program_of(command)) in PROGRAMS:
                # The tests start no shell, so nothing may be left to one.
                assert not re.search(r"[*?$|&;<>]", re.sub(r"\"[^\"$]*\"|'[^']*'| #.*", "", command.text)), command.text
                _check_ours(*command.words)
            else:
                assert program in not_run.PROGRAMS, f"{block}: run `{program}` in reader.py, or list it in not_run.py."
                _check_other(program, *command.words[1:])


@cache
def _help(program, name):
    return CliRunner().invoke(PROGRAMS[program], [name, "--help"]).output


@each_page
def test_commands_and_extras_in_the_text_exist(page):
    for span in pages.code_spans(page):
        if found := re.match(r"(curate(?:-train)?) ([a-z][\w-]*)", span):
            assert found[2] in PROGRAMS[found[1]].commands, span
            for flag in re.findall(r"(?<!\S)--[\w.-]+", span):
                assert flag in _help(found[1], found[2]), span
        if found := re.fullmatch(r"make ([\w-]+)", span):
            assert found[1] in TARGETS
    for names in re.findall(r"(?:'\.|\.whl)\[([\w,]+)\]", page.read_text(encoding="utf-8")):
        assert set(names.split(",")) <= EXTRAS.keys()


def test_every_extra_is_on_the_page_about_installing():
    assert EXTRAS.keys() <= set(pages.code_spans(pages.ROOT / "docs" / "install.md"))


def test_the_list_of_what_is_not_run_has_nothing_to_spare():
    blocks = [block for page in pages.PAGES for block in pages.blocks(page)]
    assert all(any(part in block.text for block in blocks) for part in not_run.EXAMPLES)
    assert not_run.PROGRAMS.keys() <= {not_run.program_of(each) for block in blocks for each in pages.commands(block)}
