cc_library(
    name = "passes",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    linkstatic = True,
    visibility = ["//:__subpackages__"],
    deps = [
        "//cc/ops",
        "//cc/runtime",
        "@installed//:tensorflow",
    ],
    alwayslink = True,
)
