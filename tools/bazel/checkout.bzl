"""`@checkout` has the project's files in groups, for `checkout_test`.

A test sees only the groups that it names, so Bazel runs it
again only when one of their files, or a program that it names, has changed.
"""

_GROUPS = {
    "all": ["**"],
    "cpp_headers": ["**/*.h", "**/*.hpp", "**/*.cuh", "proto/**", ".clang-tidy"],
    "cpp_client": ["client/**/*.cc", "client/**/*.cu"],
    "cpp_server": ["server/**/*.cc"],
    "cpp_tests": ["tests/**/*.c", "tests/**/*.cc"],
    "cpp_rest": ["%s/**/*.%s" % (top, end) for top in ["bench", "common", "examples", "tools"] for end in ["cc", "cu"]],
    "python_tests": [
        "client/include/ckpt/ckpt.h",
        "deploy/**",
        "docs/monitoring.md",
        "pyproject.toml",
        "tests/fuzz/corpus/**",
        "tests/golden/**",
        "tests/python/**",
        "tools/python_abi.py",
    ],
    "scripts": ["tests/**/*.sh", "tools/*.sh", "tools/guest/**"],
}

def _checkout(ctx):
    root = ctx.path(Label("//:WORKSPACE")).dirname
    for name in ctx.os.environ.get("CKPT_FILES", "").splitlines():
        if name.rpartition("/")[2] not in [".bazelignore", "BUILD.bazel", "WORKSPACE"]:
            ctx.symlink("%s/%s" % (root, name), name)
    ctx.file("BUILD.bazel", "\n".join(['package(default_visibility = ["//visibility:public"])'] + [
        "filegroup(name = %r, srcs = glob(%r, allow_empty = True))" % group
        for group in _GROUPS.items()
    ]))

# tools/test.sh and tools/lint.sh list the files in CKPT_FILES.
checkout = repository_rule(implementation = _checkout, environ = ["CKPT_FILES"])
