workspace(name = "sluice")

load("//third_party:installed.bzl", "installed_repository")

# Bazel's built-in tools load these three. Stubs keep the build free of downloads.
local_repository(
    name = "bazel_skylib",
    path = "third_party/stubs/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "third_party/stubs/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/stubs/rules_python",
)

installed_repository(
    name = "installed",
    build_file = "//third_party:installed.BUILD",
)
