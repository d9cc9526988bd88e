"""Reads declarations from C headers, and asks the compiler about them."""

import re
import subprocess

from program import ROOT

RELEASES = sorted(folder.parent for folder in ROOT.glob("tests/compat/*/include"))


def cc(source, *flags):
    __tracebackhide__ = True
    words = ["cc", *map(str, flags), "-xc", "-"]
    done = subprocess.run(words, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def preprocessed(source, *flags):
    """On one line, with no comments."""
    return " ".join(cc(source, "-E", "-P", *flags).split())


def declared_name(declaration):
    return re.search(r"(\w+) *(\[.*\])? *(: *\d+)?$", declaration.strip())[1]


def structs(text, prefix):
    """The fields of each struct, in order. A bit-field with no name is padding."""
    text = re.sub(r"(?<=[;{]) *\w+ *: *\d+ *;", "", text)
    return {
        name: [declared_name(field) for field in re.split("[;,]", body) if field.strip()]
        for name, body in re.findall(rf"struct ({prefix}\w*) ?\{{(.*?)\}}", text)
    }


def enumerators(text):
    bodies = re.findall(r"\benum \w* ?\{(.*?)\}", text)
    return [name for body in bodies for name in re.findall(r"(?:^|,) *(\w+)", body)]


def evaluate(scratch, source, expressions, *flags):
    """The value of each integer expression after `source`."""
    lines = [f'printf("%lld\\n", (long long)({expression}));' for expression in expressions]
    main = "\n".join(["#include <stdio.h>", "int main(void) {", *lines, "}"])
    cc(f"{source}\n{main}", "-o", scratch / "evaluate", *flags)
    values = subprocess.check_output([scratch / "evaluate"], text=True).split()
    return dict(zip(expressions, map(int, values), strict=True))
