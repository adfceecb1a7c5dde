sh_binary(
    name = "preload_asan",
    srcs = ["preload_asan.sh"],
)
