"""Follows a page as its reader would: every example in order, in one folder and one Python session.

A comment after an expression that is a Python literal, such as `# ["b"]`, must be that expression's value. A source or
a pipeline that an example only builds is also run, since building one reads nothing.
"""

import ast
import io
import os
import re
import tempfile
import tokenize
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import peft
import transformers
from click.testing import CliRunner
from torch import distributed

import curate.cli
import curate_train.cli
from curate import Pipeline
from curate.io.source import Source
from docs import not_run, pages, stand_ins

PROGRAMS = {"curate": curate.cli.main, "curate-train": curate_train.cli.main}
SERVER = "http://127.0.0.1:8000/v1"
# The tests put a server of their own behind each of these, but for the last, which only occurs as data.
_SAFE_ADDRESSES = (SERVER, "s3://bucket/", "hf://datasets/", "https://example.org")
_WRITTEN = re.compile(r"""(?:--out |\.run\("|save_adapters\(")(?P<made>[\w:./-]+)|(?P<used>[\w:*./-]+)""")
_LOADERS = {"peft loads": peft.AutoPeftModelForCausalLM, "transformers loads": transformers.AutoModelForCausalLM}


class Reader(dict):
    """The session's variables. `server` is the URL that answers in the place of `SERVER`."""

    def __init__(self, page, server=None, s3_client=None):
        super().__init__(__name__="__main__")
        self.page, self._server, self._s3 = page, server or SERVER, s3_client
        self._files = stand_ins.FILES | stand_ins.FILES_BY_PAGE.get(page.name, {})

    def __missing__(self, name):
        self[name] = stand_ins.VARIABLES[name](self)
        return self[name]

    def follow(self):
        for block in pages.blocks(self.page):
            if block.file_name:
                Path(block.file_name).write_text(block.text)
            if block.language == "python" and not not_run.reason(block.text):
                self._python(block)
            for command in pages.commands(block):
                if not_run.program_of(command) not in not_run.PROGRAMS and not not_run.reason(command.text):
                    self._shell(block, command)
        return self

    def provide(self, name):
        if (make := self._files.pop(name, None)) is None:
            return
        if not name.startswith("s3://"):
            make(Path(name))
            return
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder, name.removeprefix("s3://bucket/")))
            for file in Path(folder).rglob("*"):
                if file.is_file() and ".work" not in file.parts:
                    self._s3.upload_file(file, "bucket", str(file.relative_to(folder)))

    def _prepare(self, text):
        """Make what the text reads before it has written it."""
        for word in _WRITTEN.finditer(text):
            if word["made"]:
                self._files.pop(word["made"], None)
            elif "://" in (used := word["used"]) and not used.startswith(_SAFE_ADDRESSES):
                raise AssertionError(
                    f"Nothing stands in for {used}. Add a stand-in, or list the example in not_run.py."
                )
            else:
                for name in [name for name in self._files if name == used or _is_within(used, name)]:
                    self.provide(name)

    def _shell(self, block, command):
        files = [Path(word).read_text() for word in command.words if word.endswith(".yaml") and Path(word).is_file()]
        self._prepare("\n".join([" ".join(command.words), *files]))
        program, *arguments = [word.replace(SERVER, self._server) for word in command.words]
        result = CliRunner().invoke(PROGRAMS[program], arguments, "Hello.\n", command.variables, catch_exceptions=False)
        assert result.exit_code == 0, f"{block}: {command.text}\n{result.output}"
        if command.shown is not None:  # A page may cut a quoted text shorter than the command does.
            shown = re.escape(command.shown).replace("'…", ".*'…")
            assert re.fullmatch(shown, result.stdout), f"{block}: {command.text} prints:\n{result.stdout}"

    def _python(self, block):
        # With blank lines before it, a traceback gives the page's own lines.
        source = "\n" * block.line + block.text.replace(SERVER, self._server)
        tokens = tokenize.generate_tokens(io.StringIO(source).readline)
        comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}
        with _one_rank() if "torch.distributed" in source else nullcontext():
            for statement in ast.parse(source).body:
                code = ast.unparse(statement).replace(self._server, SERVER)
                self._prepare(" ".join(re.findall(r"""(?:\.run\(|save_adapters\()?"[^"]*\"""", code.replace("'", '"'))))
                if isinstance(statement, ast.Expr):
                    value = eval(compile(ast.Expression(statement.value), self.page, "eval"), self)
                    _check(
                        value, statement, _comment_after(statement, comments), f"{self.page.name}:{statement.lineno}"
                    )
                else:
                    exec(compile(ast.Module([statement], []), self.page, "exec"), self)


def _is_within(path, name):
    return name.endswith("/") and path.startswith(name)


def _comment_after(statement, comments):
    """At the end of its last line, or else on the lines below."""
    line, parts = statement.end_lineno, []
    if line in comments:
        return comments[line].string[1:].strip()
    while (line := line + 1) in comments and comments[line].start[1] == 0:
        parts.append(comments[line].string[1:].strip())
    return " ".join(parts)


def _check(value, statement, comment, where):
    if isinstance(value, Source | Pipeline):
        assert len((Pipeline(value) if isinstance(value, Source) else value).collect()), f"{where} gives no rows"
    for claim, loader in _LOADERS.items():
        if claim in comment:
            loader.from_pretrained(ast.literal_eval(statement.value.args[-1]))
    try:
        stated = ast.literal_eval(comment)
    except (SyntaxError, ValueError):
        return
    assert value == stated, f"{where} gives {value!r}, not {comment}"


@contextmanager
def _one_rank():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        distributed.init_process_group("gloo", store=distributed.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()
