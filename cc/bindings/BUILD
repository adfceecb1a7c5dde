cc_library(
    name = "bindings",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    copts = ["-fvisibility=hidden"],
    linkstatic = True,
    visibility = ["//python/tf_sluice:__pkg__"],
    deps =
        [
            "//cc:headers",
            "@installed//:pybind11",
        ],
    alwayslink = True,
)
