"""Portable digests are equal for the same program in any process, and differ for different programs."""

import os
import subprocess
import sys

import pytest

from mapdoctor.injob.usercode import identity
from mapdoctor.injob.usercode.walk import FUNCTION

pytestmark = pytest.mark.core

EVERYDAY = """
import abc, collections, dataclasses, enum, functools, logging, pathlib, re, threading, typing
from mapdoctor.injob.usercode import identity, walk
class Color(enum.Enum):
    RED, BLUE, GREEN = "r", "b", "g"
class Base(abc.ABC):
    @functools.cached_property
    def name(self): return "a"
@dataclasses.dataclass
class Config(Base):
    words: typing.Optional[set] = dataclasses.field(default_factory=lambda: set("abcdef"))
Pair = collections.namedtuple("Pair", "a b")
DATA = [Config(), set(Color), {Pair("a", 1), Pair("b", 2), Pair("c", 3)}, {("a", "b"), frozenset("cde"), len, str}]
DATA += [re.compile("a"), pathlib.Path("a"), threading.Lock(), logging.getLogger("a"), object()]
def f(row): return row in {"x", "y", "z"}, DATA
assert walk.Walk({walk.FUNCTION: f}, portable=True).problem is None
print(*identity.of_copy({walk.FUNCTION: f}).items(), sep="\\n")
"""
DIFFERENT = [
    ("{'a': [{'b': (1, {2})}]}", "{'a': [{'b': (1, {3})}]}"),
    ("1", "1.0"),
    ("{'a': 1, 'b': 2}", "{'b': 2, 'a': 1}"),
    ("(('a',),)", "('(', 'a', ')')"),
    ("math.sqrt", "cmath.sqrt"),
    ("lambda *a: a", "lambda **a: a"),
    ("lambda a=1: a", "lambda a=2: a"),
    ("memoryview(b'ab')[:1]", "memoryview(b'ab')[1:]"),
    ("numpy.arange(6)[::2]", "numpy.arange(6)[1::2]"),
    ("numpy.zeros(2, 'i4')", "numpy.zeros(2, 'f4')"),
    ("[get, other.get]", "[other.get, get]"),
    ("type('C', (), {'__doc__': 'a', 'f': get})", "type('C', (), {'__doc__': 'b', 'f': get})"),
]


def test_an_everyday_program_is_the_same_under_any_hash_seed():
    def run(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", EVERYDAY], env=environment, text=True, timeout=60)

    first = run("1")
    assert "`DATA`" in first and first == run("2") == run("3")


@pytest.mark.parametrize(("one", "another"), DIFFERENT)
def test_different_values_differ(one, another, in_child):
    def action(module):
        found = []
        for source in (one, one, another):
            module.X = eval(source, vars(module))
            found.append(identity.of_copy({FUNCTION: module.f}))
        return found

    source = "import cmath, math, numpy, other\nK = 2\ndef get(): return K\ndef f(): return X.__doc__"
    first, again, second = in_child(source, action)
    assert not identity.differences(first, again) and identity.differences(first, second)
