import ast
import re
import tomllib
from pathlib import Path

import truetune
from truetune.doctor import catalogue

SOURCE = Path(truetune.__file__).parent
CODE = r"[a-z]+(-[a-z]+)+"


def strings(node):
    """Those that the expression can evaluate to, or that the table holds."""
    match node:
        case ast.Constant(value=str(value)):
            return {value}
        case ast.IfExp():
            return strings(node.body) | strings(node.orelse)
        case ast.Dict() | ast.Tuple():
            return set().union(*map(strings, ast.iter_child_nodes(node)))
    return set()


def place_of_code(definition):
    if isinstance(definition, ast.ClassDef):
        names = [each.target.id for each in definition.body if isinstance(each, ast.AnnAssign)]
    else:
        names = [each.arg for each in definition.args.args if each.arg != "self"]
    return names.index("code") if "code" in names else None


def codes_in_source():
    """Strings passed as a `code`, and those in the tables of a module that makes findings."""
    texts = [path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")]
    trees = [ast.parse(text) for text in texts if "Finding" in text]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    places = {
        (node.name, place)
        for node in nodes
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        and (place := place_of_code(node)) is not None
    }
    codes, likely = set(), set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
        codes.update(*(strings(each.value) for each in call.keywords if each.arg == "code"))
        likely.update(*(strings(arg) for at, arg in enumerate(call.args) if (name, at) in places))
    for statement in (statement for tree in trees for statement in tree.body):
        if isinstance(getattr(statement, "value", None), ast.Dict):
            likely |= strings(statement.value)
    return codes | {code for code in likely if re.fullmatch(CODE, code)}


def test_every_code_in_the_source_has_a_page():
    codes = codes_in_source()
    assert {"overfitting", "loss-on-padding", "fast-path-unfit", "template-refused"} <= codes
    assert not codes - catalogue.pages().keys(), "add them to doctor/catalogue.toml"


def test_no_code_has_two_pages():
    groups = tomllib.loads((SOURCE / "doctor/catalogue.toml").read_text(encoding="utf-8"))
    assert [code for codes in groups.values() for code in codes] == list(catalogue.pages())


def test_the_docs_page_shows_every_code():
    assert re.findall("^### (.+)", catalogue.document(), re.MULTILINE) == list(catalogue.pages())


def test_every_cause_that_a_log_suggests_has_a_page():
    named = re.findall(f'"({CODE})"', (SOURCE / "doctor/logs/causes.py").read_text())
    assert named
    assert {code for code, _ in named} <= catalogue.pages().keys()


def test_pages_point_only_to_codes_that_exist():
    for page in catalogue.pages().values():
        for words in page.sections().values():
            assert {code for code, _ in re.findall(f"`({CODE})`", words)} <= {*catalogue.pages()}


def test_the_docs_page_is_current():
    written = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
    assert written == catalogue.document(), catalogue.REGENERATE
