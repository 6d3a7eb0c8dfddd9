import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxfd as fd
from jaxfd.logic.syntax import parse
from jaxfd.logic.tree import Node, names, show

TOKENS = (
    "a b x x[0] s.t G F X GF U W R B ( ) ( ) [0..2] [1] [n..] ! & | -> <-> xor < <= == != > "
    "+ - * / ** 0 1 2.5 1e999 abs( min( , true 'q' \"F\" Y O H S rise( count( 2h"
)


@pytest.mark.parametrize(
    ("text", "same"),
    [
        ("a && b || not c", "(a & b) | !c"),
        ("a AND ~b or False", "a & !b | false"),
        ("a ∧ ¬b → x ≥ 1", "(a & !b) -> (x >= 1)"),
        ("a => b <=> c implies d", "a -> (b <-> (c -> d))"),
        ("a xor b | c", "a xor (b | c)"),
        ("[](a -> <>[0,3] b) & []<>c", "G(a -> F[0..3] b) & G F c"),
        ("□(a → ◇[0..3] ○b)", "G(a -> F[0..3] X b)"),
        ("always(a implies eventually[0:3] b Until c)", "G(a -> (F[0..3] b) U c)"),
        ("<> x <> 1", "F(x != 1)"),
        ("GF a", "G(F(a))"),
        ("XX(x>1)", "X X x > 1"),
        ("GF[0..3]!a", "G(F[0..3](!a))"),
        ("G a U b & c", "((G a) U b) & c"),
        ("a U b R c", "a U (b R c)"),
        ("F[0,2] x>-1", "F[0..2](x > (-1))"),
        ("1 < x <= 2", "1 < x & x <= 2"),
        ("previously a since Once[0:2] historically b", "Y(a) S O[0..2](H(b))"),
        ("Y a S b & H[0,2] !c -> Y[2]x > 1", "((Y(a) S b) & H[0..2](!c)) -> Y[2](x > 1)"),
        ("H S S S O O", "'H' S 'S' S O('O')"),
        ("G(H S > 1 & O B)", "G(H('S' > 1) & O('B'))"),
        ("1 < count(a) & !rise (Y)", "count(a) > 1 & !(rise('Y'))"),
        ("x > 1W x>2S x>3or a", "((x > 1) W ((x > 2) S (x > 3))) | a"),
        ("x<-3", "x < -3"),
        ("x = true", "x == 1"),
        ("-x^2 - y - 2*z/3 > .5e1", "((-(x**2)) - y) - ((2*z)/3) > 5"),
    ],
)
def test_spellings_and_precedence(text, same):
    assert parse(text) == parse(same)


@pytest.mark.parametrize(
    "name",
    ["Fuel", "Xpos", "Gas", "F1", "U_in", "FX", "GF", "R", "s41.transfer", "order", "notice"],
)
def test_signal_names(name):
    for text in f"G({name})", f"G {name} U {name}", f"{name} and F {name} > 1", f"!{name}[0]":
        assert names(parse(text)) == [name]


@pytest.mark.parametrize(
    "name", ["Y", "O", "H", "S", "count", "rise", "fall", "since", "once", "Previously", "h"]
)
def test_the_words_of_the_past_are_names_where_a_name_can_stand(name):
    for text in [
        "G(# < 3 & # > 1 | # <> 2 | # != 4)",
        "G(# -> F[0..2] #)",
        "G(#[0] > 1 & #[0, 2] U #[1]and a)",
        "G(# - 1 > 0 & # -x > abs(#) * #)",
        "GF # U # W[0..#] # R -x < # until !# B (#) xor # or <> #",
        "X[#] X #",
        "F[#..2 * #] 1 < #",
    ]:
        assert parse(text.replace("#", name)) == parse(text.replace("#", f"'{name}'")), text
    assert show(parse(f"{name} > 1")) == f"{name} > 1"  # which a fingerprint hashes


def test_an_operators_letter_is_a_name_in_a_comparison():
    assert names(parse("G(X > 3 & F * 2 < G)")) == ["X", "F", "G"]


@pytest.mark.parametrize(
    ("text", "problem", "place"),
    [
        ("G(a -> )", "unexpected '\\)'", 7),
        ("G(a", "ends too early", 3),
        ("", "ends too early", 0),
        ("a $ b", "unexpected '\\$'", 2),
        ("G(a & x + 1)", "a number stands", 6),
        ("(a & b) > 1", "a condition stands", 1),
        ("G(exec(x) > 1)", "'exec' is none of", 2),
        ("min(x) > 1", "two or more", 0),
        ("F[3] a", "takes a range", 1),
        ("X[1..2] a", "one number", 1),
        ("Y[1..2] a", "one number", 1),
        ("O[3] a", "takes a range", 1),
        ("G count(a)", "must be compared", 2),
        ("count(a) + 1 > 2", "must be compared, alone", 0),
        ("count(a) > count(b)", "with a constant", 11),
        ("rise(a) > 0", "a condition stands", 0),
    ],
)
def test_errors_point_at_the_place(text, problem, place):
    with pytest.raises(ValueError, match=problem) as caught:
        parse(text)
    assert str(caught.value).splitlines()[-1] == " " * (4 + place) + "^"


@pytest.mark.parametrize(
    "text",
    ["a & " * 3000 + "a", "!" * 5000 + "a", "x" + "+x" * 2000 + ">0", "G" * 9000 + " a b", 3],
    ids=range(5),
)
def test_limits_on_length_and_nesting(text):
    with pytest.raises(ValueError, match=r"limit|nest|unexpected|is text"):
        parse(text)


def test_text_just_within_the_limits():
    assert parse("(" * 4000 + "a" + ")" * 4000) == parse("a")
    assert fd.Monitor([("ok", "!" * 96 + "x > 0", "ok")]).edges()[0] == ("ok", "x > 0", "ok")


@given(st.text())
def test_any_name_can_be_quoted(name):
    node = Node("flag", name=name)
    assert parse(show(node)) == node


NUMBERS = st.recursive(
    st.sampled_from(["x", "FX", "'X'", "v[1]", "0", "2.5", "1e300"]),
    lambda n: (
        st.builds("({} {} {})".format, n, st.sampled_from(["+", "-", "*", "/", "**"]), n)
        | st.builds("{}({})".format, st.sampled_from(["-", "abs", "log"]), n)
    ),
    max_leaves=4,
)
FORMULAS = st.recursive(
    st.sampled_from(["a", "true", "'F'", "H", "S", "Y[0]", "count(a) < 2"])
    | st.builds("{} {} {}".format, NUMBERS, st.sampled_from(["<", ">=", "=="]), NUMBERS),
    lambda f: (
        st.builds(
            "{}({})".format,
            st.sampled_from(["!", "G", "X", "F[0..2]", "G[1..]", "Y", "Y[2]", "H", "rise"]),
            f,
        )
        | st.builds("({}) {} ({})".format, f, st.sampled_from(["&", "|", "->", "xor", "W", "S"]), f)
    ),
    max_leaves=4,
)


@given(FORMULAS)
def test_what_is_shown_parses_back(text):
    assert parse(show(parse(text))) == parse(text)


@pytest.mark.spot
@pytest.mark.filterwarnings("ignore:this requirement can never")
@pytest.mark.usefixtures("spot_in_process")
@settings(max_examples=40)
@given(st.text() | st.lists(st.sampled_from(TOKENS.split()), max_size=7).map(" ".join) | FORMULAS)
def test_any_text_gives_a_value_error_or_a_monitor_that_reads_back(tmp_path_factory, text):
    try:
        monitor = fd.ltl(text)
    except ValueError as error:
        assert "Spot cannot" not in str(error)
        return
    file = tmp_path_factory.getbasetemp() / "any.json"
    monitor.save(file)
    assert repr(fd.load_monitor(file)) == repr(monitor)
    assert fd.load_monitor(file).fingerprint == monitor.fingerprint
