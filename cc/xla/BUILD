cc_library(
    name = "xla",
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
