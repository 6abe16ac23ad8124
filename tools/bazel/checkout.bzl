"""Tests that run on the checkout's files across packages, such as linters and pytest.

`@checkout` has those files in groups. A test sees only the groups that it names, so Bazel runs it
again only when one of their files, or a program that it names, has changed.
"""

load("@rules_shell//shell:sh_test.bzl", "sh_test")

_GROUPS = {
    "all": ["**"],
    "cpp_headers": ["**/*.h", "**/*.hpp", "**/*.cuh", "proto/**", ".clang-tidy"],
    "cpp_client": ["client/**/*.cc", "client/**/*.cu"],
    "cpp_server": ["server/**/*.cc"],
    "cpp_tests": ["tests/**/*.c", "tests/**/*.cc"],
    "cpp_rest": ["%s/**/*.%s" % (top, end) for top in ["bench", "common", "examples", "tools"] for end in ["cc", "cu"]],
    "python_tests": [
        "deploy/**",
        "docs/monitoring.md",
        "pyproject.toml",
        "tests/fuzz/corpus/**",
        "tests/golden/**",
        "tests/python/**",
    ],
    "scripts": ["tests/**/*.sh", "tools/*.sh", "tools/guest/**"],
}

def _checkout(ctx):
    root = ctx.path(Label("//:WORKSPACE")).dirname
    for name in ctx.os.environ.get("CKPT_FILES", "").splitlines():
        if name.rpartition("/")[2] not in ["BUILD.bazel", "WORKSPACE"]:
            ctx.symlink("%s/%s" % (root, name), name)
    ctx.file("BUILD.bazel", "\n".join(['package(default_visibility = ["//visibility:public"])'] + [
        "filegroup(name = %r, srcs = glob(%r, allow_empty = True))" % group
        for group in _GROUPS.items()
    ]))

# tools/test.sh and tools/lint.sh list the files in CKPT_FILES.
checkout = repository_rule(implementation = _checkout, environ = ["CKPT_FILES"])

def checkout_test(name, command, files, programs = [], tags = [], **kwargs):
    """A test that ./dev runs by name, once it has installed what the command needs.

    Args:
      name: the test's.
      command: words, to be run at the root of a copy of the checkout.
      files: the groups that the copy has, beside the scripts.
      programs: targets that it has under bazel-bin/.
      tags: for sh_test.
      **kwargs: likewise.
    """
    sh_test(
        name = name,
        srcs = ["//tools/bazel:in_checkout.sh"],
        args = command,
        data = programs + ["@checkout//:" + group for group in files + ["scripts"]],
        # They make namespaces and guests of their own.
        tags = tags + ["manual", "no-sandbox"],
        timeout = "eternal",
        **kwargs
    )
