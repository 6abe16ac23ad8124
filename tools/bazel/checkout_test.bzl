"""Tests that run on files across packages, such as linters and pytest."""

load("@rules_shell//shell:sh_test.bzl", "sh_test")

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
