"""Reading word2vec's text format."""

import pytest

from data_tools.tokenization.word_vectors import read_word_vectors
from tests.factories import write_lines


@pytest.mark.parametrize("separator", [" ", "\t"])
@pytest.mark.parametrize("header", [[], ["2 3"], ["2\t3"], ["2 3 "]])
def test_every_vector_is_read_with_any_separator_and_header(separator, header, tmp_path):
    lines = [separator.join(cells) for cells in ("房123", "子456")]
    path = write_lines(tmp_path / "vectors.txt", [*header, *lines])
    ids, vectors = read_word_vectors(path, {"2": 0, "房": 1, "子": 2})
    assert (ids.tolist(), vectors.tolist()) == ([1, 2], [[1, 2, 3], [4, 5, 6]])
