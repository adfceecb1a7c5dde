cc_library(
    name = "passes",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    linkstatic = True,
    visibility = ["//:__subpackages__"],
    deps = [
        "//cc/ops",
        "@installed//:tensorflow",
    ],
    alwayslink = True,
)
