import ast
from graphlib import TopologicalSorter

from support import ROOT


def test_imports_point_one_way():
    parts = {path.stem for path in (ROOT / "reaper").iterdir() if not path.name.startswith("__")}
    uses = {part: set() for part in parts}
    for path in ROOT.glob("reaper/**/*.py"):
        part = path.relative_to(ROOT / "reaper").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if part in parts and isinstance(node, ast.ImportFrom) and node.module.startswith("reaper"):
                uses[part] |= {f"{node.module}.{alias.name}".split(".")[1] for alias in node.names} & parts - {part}
    assert len(list(TopologicalSorter(uses).static_order())) == len(parts)
    assert uses["verdict"] == {"lock", "rules"}
    assert uses["formats"] == {"lock", "rules", "text"}
