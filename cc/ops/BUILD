cc_library(
    name = "ops",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    linkstatic = True,
    visibility = ["//:__subpackages__"],
    deps = ["@installed//:tensorflow"],
    alwayslink = True,
)
