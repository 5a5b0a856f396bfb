"""One list of scenarios over every tokenizer family."""

import pickle
import random

from tests.text.scenarios import TEXTS, in_chunks, stepped


def test_a_usual_tokenizer_gets_a_table(tabled):
    assert tabled.detok.fallback_reason is None


def test_an_odd_tokenizer_says_why_it_has_none(windowed):
    assert "decode" in windowed.detok.fallback_reason


def test_valid_text_equals_the_tokenizers_own(family):
    for text in [*TEXTS, " ".join(TEXTS) * 3]:
        ids = family.encode(text)
        own = family.decode(ids)
        assert family.detok.decode(ids, skip_special_tokens=True) == own
        assert "".join(stepped(family.detok.stream(skip_special_tokens=True), ids)) == own


def test_random_valid_ids_equal_the_tokenizers_own(family):
    rng, detok = random.Random(0), family.detok
    pool = [*rng.choices(range(family.size), k=300), *family.encode("a   b \n ") * 15]
    pool = [i for i in pool if detok.token_text(i)[:7] not in ("", "\ufffd", "bytes:\\")]
    for _ in range(150):
        ids = rng.choices(pool, k=rng.randint(1, 6))
        assert detok.decode(ids, skip_special_tokens=True) == family.decode(ids), ids


def test_a_prompt_may_be_cut_anywhere(tabled):
    detok = tabled.detok
    for text in TEXTS:
        ids = tabled.encode(text)
        steps = stepped(detok.stream(), ids)
        for cut in range(len(ids) + 1):
            assert stepped(detok.stream(prompt_ids=ids[:cut]), ids[cut:]) == steps[cut:]


def test_any_ids_in_any_chunks_after_any_prompt_equal_decode(tabled):
    rng, detok = random.Random(1), tabled.detok
    pool = [*tabled.encode(" ".join(TEXTS)), *rng.choices(range(tabled.size), k=60), *range(300)]
    pool += [-1, tabled.size + 5, 2**70, tabled.special or 0, *tabled.encode("  a")] * 15
    for _ in range(200):
        ids, skip = rng.choices(pool, k=rng.randint(0, 30)), rng.random() < 0.5
        steps = stepped(detok.stream(skip_special_tokens=skip), ids)
        assert "".join(steps) == detok.decode(ids, skip_special_tokens=skip)

        cut = rng.randint(0, len(ids))
        stream = detok.stream(prompt_ids=ids[:cut], skip_special_tokens=skip)
        texts = [stream.push(chunk).text for chunk in in_chunks(ids[cut:], rng)]
        assert "".join(texts) + stream.finish() == "".join(steps[cut:])


def test_any_ids_after_a_word_are_their_bytes_with_replacement(tabled):
    rng, detok, word = random.Random(2), tabled.detok, tabled.encode("the")
    ids = rng.choices([*range(1300), *rng.choices(range(tabled.size), k=300)], k=3000)
    joined = b"".join(map(detok.token_bytes, ids))
    assert detok.decode(word + ids) == "the" + joined.decode(errors="replace")


def test_a_skipped_or_unknown_id_changes_nothing_even_inside_a_character(tabled):
    ids = tabled.encode("龘 👩‍👧 ok")
    for place in range(len(ids) + 1):
        mixed = [*ids[:place], tabled.special or -1, -1, tabled.size + 9, *ids[place:]]
        stream = tabled.detok.stream(skip_special_tokens=True)
        assert "".join(stepped(stream, mixed)) == tabled.decode(ids)


def test_a_special_token_is_shown_unless_skipped(tabled):
    ids = [tabled.special or -1]
    assert tabled.detok.decode(ids, skip_special_tokens=True) == ""
    assert tabled.detok.decode(ids) == tabled.detok.token_text(ids[0]).strip()
    assert bool(tabled.detok.decode(ids)) == (tabled.special is not None)


def test_a_detokenizer_survives_pickling(family):
    copy = pickle.loads(pickle.dumps(family.detok))
    ids = [*family.encode(" ".join(TEXTS)), family.special or 0]
    assert copy.fallback_reason == family.detok.fallback_reason
    for skip in (False, True):
        want = family.detok.decode(ids, skip_special_tokens=skip)
        assert copy.decode(ids, skip_special_tokens=skip) == want
