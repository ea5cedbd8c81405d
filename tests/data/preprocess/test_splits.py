"""What is held out, and how the rows about one picture are stored."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from more_itertools import powerset

from hive_mega.data.preprocess.holding_out import choose_held_out
from hive_mega.errors import UserError
from tests.data.examples import answer, llava, noise, open_corpus, write_lines


def answers(data):
    corpus = open_corpus(data)
    return [answer(corpus, index) for index in range(len(corpus))]


def test_no_picture_and_no_question_is_on_both_sides(make_data, tmp_path):
    rows = []
    for number in range(20):
        for kind in ("png", "bmp"):
            noise(number).save(tmp_path / f"{number}.{kind}")
            rows.append(llava("?", f"p{number} {kind}", image=f"{number}.{kind}"))
        rows += [
            llava(f"Why {number}?", f"q{number} so"),
            llava(f"Hi {number}", f"q{number} hi", f"why  {number}?", "thus"),
        ]
    data = make_data(write_lines(tmp_path / "rows.jsonl", rows), valid_share=0.5)
    train, valid = ({text.split()[0] for text in answers(each)} for each in (data, data / "valid"))
    assert train.isdisjoint(valid) and len(train) == len(valid) == 20


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 2, 7, 12, 30, 100]), min_size=1, max_size=9),
    st.floats(0.02, 0.9),
    st.integers(0, 9),
)
def test_the_share_is_met_whenever_the_groups_allow_it(sizes, share, seed):
    groups, target = np.repeat(np.arange(len(sizes)), sizes), share * sum(sizes)

    def is_near(count):
        return 0 < count < len(groups) and abs(count - target) <= max(target / 5, 0.5) + 1e-9

    if any(is_near(sum(subset)) for subset in powerset(sizes)):
        held = choose_held_out(groups, share, seed)
        assert is_near(held.sum()) and {*groups[held]}.isdisjoint(groups[~held])
    else:
        with pytest.raises(UserError, match="within a fifth"):
            choose_held_out(groups, share, seed)


def test_a_picture_is_stored_about_once_and_its_rows_still_spread(make_data, tmp_path):
    for number in range(60):
        noise(number, 64, 64).save(tmp_path / f"{number}.png")
    rows = [llava("?", str(n % 60), image=f"{n % 60}.png") for n in range(600)]
    rows += [llava("?", f"{n} {n + 1}", image=[f"{n}.png", f"{n + 1}.png"]) for n in range(0, 20, 2)]
    data = make_data(write_lines(tmp_path / "rows.jsonl", rows), shard_mib=0.1)
    stored, pictures = (
        sum(file.stat().st_size for file in each) for each in (data.glob("*.mds"), tmp_path.glob("*.png"))
    )
    assert len([*data.glob("*.mds")]) > 5 and stored < 1.4 * pictures

    corpus, tiles = open_corpus(data, shuffle_window=300), {}
    for index, text in enumerate(answers(data)):
        for number, tile in zip(
            text.split(), corpus[index].tiles[:2] if " " in text else corpus[index].tiles[-1:], strict=True
        ):
            assert tiles.setdefault(number, tile.tobytes()) == tile.tobytes()
    assert len({*tiles.values()}) == 60
    order = np.array(answers(data))[corpus.order(0).ids(0, len(corpus))]
    assert (order[1:] == order[:-1]).mean() < 0.06
