cc_library(
    name = "runtime",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    linkstatic = True,
    visibility = ["//:__subpackages__"],
    deps = [
        "//cc/ops",
        "//cc/runtime/math/simd",
        "@installed//:tensorflow",
    ],
    alwayslink = True,
)
