"""Reading and writing the text of a spec."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from inputs import examples

from hvd_sparse import Spec, parse_spec


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("none", "none"),
        (" NONE\r\n", "none"),
        ("quant:4", "quant:4"),
        ("Quant = 8", "quant:8"),
        ("quant2", "quant:2"),
        ("quant:4bit", "quant:4"),
        ("quant: 4 bits", "quant:4"),
        ("TopK: 1%", "topk:0.01"),
        ("top-k:1e-2", "topk:0.01"),
        ("top_k 0.7 %", "topk:0.007"),
        ("Top k:.5", "topk:0.5"),
        ("topk:1/100", "topk:0.01"),
        ("topk:1", "topk:1.0"),
        ("'topk:0.01'", "topk:0.01"),
        ('" topk : 0.01 "', "topk:0.01"),
        ('\\"topk:0.01\\"', "topk:0.01"),
        ("topk:0.01,", "topk:0.01"),
        ("FP16", "fp16"),
        ("bf-16 , decay 0.5", "bf16,decay=0.5"),
        ("Sign,rescale=LR,nesterov=.9", "sign,nesterov=0.9,rescale=lr"),
        ("dither 4 bit, Levels: POW2", "dither:4,levels=pow2"),
        ("dither:8,levels=linear", "dither:8"),
        ("Block Top-K 5%", "blocktopk:0.05"),
        ("block_topk:0.05,bits=1bit", "blocktopk:0.05,bits=1"),
        ("random-k:1/10,bits=32", "randomk:0.1"),
        ("DGC:0.1%,ramp=1e3 steps,momentum=0.5", "dgc:0.001,momentum=0.5,ramp=1000"),
        ("Safe", "quant:4"),
        ("safe,decay=0.5", "quant:4,decay=0.5"),
        ("topk:1%, Decay = 90%", "topk:0.01,decay=0.9"),
    ],
)
def test_specs_as_people_type_them(typed, meant):
    assert str(parse_spec(typed)) == meant
    assert parse_spec(typed) == parse_spec(meant)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "it is empty"),
        ("topk", "the density is missing"),
        ("quant", "the number of bits is missing"),
        ("topk:99", "To drop 99% of the values, write topk:0.01"),
        ("topk:99.9", "write topk:0.001"),
        ("topk:5", "To keep 5% of the values, write topk:0.05"),
        ("topk:1000", "write topk:0.001"),
        ("topk:0,01", "write numbers without one"),
        ("topk:0.01,decay=0,9", "write numbers without one"),
        ("topk:0.01,0.9", "a comma starts an option"),
        ("topk:0.01, 0.9", "there is no option '0.9'"),
        ("dgc:0.01,ramp=1,000", "write numbers without one"),
        ("top\u2011k:0.01", "(U+2011) is not ASCII"),
        ("\u201ctopk:0.01\u201d", "(U+201C) is not ASCII"),
        ("topk:0", "above 0 and at most 1"),
        ("topk:-0.1", "above 0 and at most 1"),
        ("topk:1e999", "above 0 and at most 1"),
        ("topk:nan", "must be a number, not 'nan'"),
        ("quant:3", "2, 4 or 8 bits, not 3"),
        ("quant:4.5", "must be a whole number, not 4.5"),
        ("qaunt:4", "there is no method 'qaunt' (the nearest is quant)"),
        ("fp8", "there is no method 'fp8'"),
        ("float16", "there is no method 'float16' (the nearest is fp16)"),
        ("bfloat16", "(the nearest is bf16)"),
        ("signsgd", "(the nearest is sign)"),
        ("sign:1", "sign takes no value"),
        ("safe:4", "safe takes no value"),
        ("dgc:99.9", "write dgc:0.001"),
        ("dgc:0.01,nesterov=0.9", "write momentum="),
        ("dgc:0.01,momentum=1", "below 1"),
        ("dgc:0.01,ramp=-1", "a number of steps"),
        ("dgc:0.01,ramp=1e999", "a whole number"),
        ("topk:0.01,bits=3", "1, 2, 4, 8, 16 or 32, not 3"),
        ("topk:0.01,bit=4", "topk has bits, decay, nesterov, rescale"),
        ("quant:4,bits=4", "there is no option 'bits'"),
        ("dither:4,levels=log", "linear or pow2"),
        ("dither:2,levels=pow2", "needs 4 or 8 bits"),
        ("sign,nesterov=1", "below 1"),
        ("sign,rescale=yes", "only lr"),
        ("sign,rescale", "rescale is missing"),
        ("none,nesterov=0.9", "no residual"),
        ("0.01", "must start with a method's name"),
        ("none:1", "none takes no value"),
        ("none,decay=0.5", "no residual"),
        ("quant:4,speed=1", "there is no option 'speed'"),
        ("quant:4,decay=2", "between 0 and 1"),
        ("quant:4,decay", "decay is missing"),
        ("quant:4,decay=1,decay=0.5", "given twice"),
        (0.01, "it must be text, not float"),
    ],
)
def test_a_bad_spec_names_the_fault_and_the_valid_forms(typed, message):
    with pytest.raises(ValueError, match=r"Valid forms: none; .*quant:B .*; topk:D") as caught:
        parse_spec(typed)
    assert message in str(caught.value)


words = ["dgc", "sign", "fp16", "safe", "bits", "ramp", "nesterov"]
words += ["topk", "quant", "none", "decay", *":,=%/.-e '\n", "0", "1", "4", "9" * 400, "\u0664"]


@examples(400)
@given(st.one_of(st.text(), st.lists(st.sampled_from(words), max_size=9).map("".join)))
def test_any_text_is_refused_clearly_or_survives_a_round_trip(text):
    try:
        spec = parse_spec(text)
    except ValueError as error:
        assert "Valid forms" in str(error)  # noqa: PT017
    else:
        assert isinstance(spec, Spec)
        assert parse_spec(str(spec)) == spec


@examples(50)
@given(st.floats(0, 1, exclude_min=True), st.floats(0, 1))
def test_numbers_are_read_exactly(density, decay):
    spec = parse_spec(f"topk:{density},decay={decay}")
    assert (spec.density, spec.decay) == (density, decay)
    assert parse_spec(spec) is spec
