exports_files(["pyproject.toml"])

# What the tests of the documentation, the demo and the benchmark read.
filegroup(
    name = "manual",
    srcs = glob([
        "*.md",
        "benchmarks/**/*.py",
        "docs/**",
        "examples/*.py",
    ]),
    visibility = ["//tests:__pkg__"],
)
