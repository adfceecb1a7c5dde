cc_binary(
    name = "libsluice.so",
    linkopts = [
        "-Wl,-soname,libsluice.so",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    deps = [
        "//cc:sluice",
        "@installed//:version_stamp",
    ],
)

# Finds libsluice.so by name, which the package loads first.
cc_binary(
    name = "_native.so",
    additional_linker_inputs = [":libsluice.so"],
    linkopts = ["$(location :libsluice.so)"],
    linkshared = True,
    deps = [
        "//cc/bindings",
        "@installed//:tensorflow",
    ],
)

py_library(
    name = "tf_sluice",
    srcs = glob(["**/*.py"]),
    data = [
        ":_native.so",
        ":libsluice.so",
    ],
    imports = [".."],
    visibility = ["//visibility:public"],
)
