_AVX2 = [
    "-mavx2",
    "-mbmi2",
    "-mfma",
]

_INSTRUCTION_SETS = {
    "avx2": _AVX2,
    "avx512": _AVX2 + [
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512f",
        "-mavx512vl",
    ],
    "baseline": [],
}

# One copy of the kernels for each instruction set. Each gets an Eigen namespace of its own, or the
# linker could pick an AVX-512 copy of an inline function for code that must run anywhere.
[
    cc_library(
        name = name,
        srcs = ["kernel_set.cc"] + glob(["*.h"]),
        copts = flags + [
            "-DEigen=SluiceEigen_" + name,
            "-DSLUICE_INSTRUCTION_SET=" + name,
            "-Wno-ignored-attributes",
            "-Wno-maybe-uninitialized",
            "-Wno-psabi",
            "-Wno-uninitialized",
            "-ffp-contract=off",
            "-fno-stack-protector",
            "-fvisibility=hidden",
            "-fwrapv",
        ],
        linkstatic = True,
        deps = ["@installed//:tensorflow"],
    )
    for name, flags in _INSTRUCTION_SETS.items()
]

cc_library(
    name = "simd",
    srcs = ["kernels.cc"],
    hdrs = ["kernels.h"],
    linkstatic = True,
    visibility = ["//cc/runtime:__pkg__"],
    deps = _INSTRUCTION_SETS.keys(),
)
