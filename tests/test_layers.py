"""Imports between the packages point one way. Imports inside functions count too."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "plml_tf"
# Each may import only from itself and from those before it.
LAYERS = [
    *("errors", "constants", "utils", "data", "settings", "distribute", "models", "embedding"),
    *("heads", "training", "pretrain", "meta", "evaluation", "labeling", "serving", "report"),
    *("experiment", "sweeps", "main", "predict", "suggest", "evaluate", "sweep", "__init__"),
]
# Heads are functions of features, and models are Keras layers without I/O or collectives.
FORBIDDEN_IMPORTS = {
    "heads": ("settings", "data"),
    "models": ("distribute.worker_group", "data.array_cache", "data.view_cache", "data.store"),
}


def list_imports(source):
    """Returns the dotted names below `plml_tf` that the Python `source` imports."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "Imports must be absolute."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name.removeprefix("plml_tf.") for name in names if name.startswith("plml_tf.")]


def find_violations(layer, source):
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    forbidden_prefixes = tuple(f"{module}." for module in FORBIDDEN_IMPORTS.get(layer, ()))
    return [
        name
        for name in list_imports(source)
        if name.partition(".")[0] not in allowed_layers or f"{name}.".startswith(forbidden_prefixes)
    ]


def get_layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_package_root_contains_only_the_layers():
    assert {get_layer(path) for path in PACKAGE.rglob("*.py")} <= set(LAYERS)


def test_imports_point_to_lower_layers():
    violations = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for path in sorted(PACKAGE.rglob("*.py"))
        for name in find_violations(get_layer(path), path.read_text(encoding="utf-8"))
    ]
    assert not violations, "\n".join(violations)


def test_find_violations_detects_deferred_and_forbidden_imports():
    source = "import plml_tf.utils.files, plml_tf.data\ndef f():\n    from plml_tf import training"
    assert find_violations("heads", source) == ["data", "training"]
