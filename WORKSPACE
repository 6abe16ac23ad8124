workspace(name = "ckptd")

load("//tools/bazel:checkout.bzl", "checkout")
load("//tools/bazel:system.bzl", "system_libraries")

system_libraries(name = "system")

checkout(name = "checkout")

# Bazel's built-in packages load these, and would download them. A C++ build uses none.
[
    local_repository(
        name = name,
        path = "tools/bazel/placeholders/" + name,
    )
    for name in [
        "bazel_skylib",
        "remote_coverage_tools",
        "rules_cc",
        "rules_java",
        "rules_python",
        "rules_shell",
    ]
]
