cc_library(
    name = "kernels",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    linkstatic = True,
    visibility = ["//:__subpackages__"],
    deps = [
        "//cc/runtime",
        "@installed//:tensorflow",
    ],
    alwayslink = True,
)
