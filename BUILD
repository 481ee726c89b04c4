# Third-party packages come from the Python on PATH, so that requirements.txt stays their one list:
#
#   launch/test.sh && source .venv/bin/activate && bazel test //...

py_library(
    name = "library",
    srcs = glob(["plml_tf/**/*.py"]),
    data = glob([
        "configs/*.py",
        "plml_tf/**/*.css",
        "plml_tf/**/*.html",
        "plml_tf/**/*.js",
        "plml_tf/**/*.toml",
    ]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

# One command per entry point, such as //:main and //:predict.
[
    py_binary(
        name = file[len("plml_tf/"):-len(".py")],
        srcs = [file],
        deps = [":library"],
    )
    for file in glob(
        ["plml_tf/*.py"],
        exclude = [
            "plml_tf/__init__.py",
            "plml_tf/constants.py",
            "plml_tf/errors.py",
        ],
    )
]

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["tests/**/*.py"],
        exclude = ["tests/**/test_*.py"],
    ),
    data = glob([
        "*.md",
        "docs/*",
        "tests/**/*.txt",
        "tests/fixtures/*.toml",
        "tests/fixtures/*.tar.xz",
    ]) + [
        "pyproject.toml",
        "requirements.txt",
        "setup.py",
    ],
    deps = [":library"],
)

[
    py_test(
        name = file[len("tests/"):-len(".py")],
        size = "large",
        srcs = [
            file,
            "tests/run_pytest.py",
        ],
        args = [file],
        main = "tests/run_pytest.py",
        deps = [":test_support"],
    )
    for file in glob(["tests/**/test_*.py"])
]
