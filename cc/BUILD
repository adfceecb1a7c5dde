load(":headers_only.bzl", "headers_only")

package(default_visibility = ["//:__subpackages__"])

cc_library(
    name = "sluice",
    deps = [
        "//cc/kernels",
        "//cc/ops",
        "//cc/passes",
        "//cc/xla",
    ],
)

# The Python module calls into the op library and must not register its ops again.
headers_only(
    name = "headers",
    library = ":sluice",
)
