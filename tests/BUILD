load(":pytest.bzl", "pytest_files")

pytest_files(
    name = "tests",
    srcs = glob(["**/test_*.py"]),
    data = glob(["data/**"]) + ["//:manual"],
    support = glob(
        ["**/*.py"],
        exclude = ["**/test_*.py"],
    ),
)
