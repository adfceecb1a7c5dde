SOURCES = glob(["**/*.cc"])

# Parsing XLA's headers takes far longer than any of these files, so they share one compilation.
genrule(
    name = "unity",
    outs = ["unity.cc"],
    cmd = "printf '#include \"cc/xla/%s\"\\n' " + " ".join(SOURCES) + " > $@",
)

cc_library(
    name = "xla",
    srcs = [":unity"],
    hdrs = glob(["**/*.h"]),
    copts = [
        "-O1",
        "-Wno-maybe-uninitialized",
        "-Wno-subobject-linkage",
    ],
    linkstatic = True,
    textual_hdrs = SOURCES,
    visibility = ["//:__subpackages__"],
    deps = [
        "//cc/runtime",
        "@installed//:tensorflow",
    ],
    alwayslink = True,
)
