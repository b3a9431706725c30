from fractions import Fraction

import numpy as np
import pytest
import torch

from seqtool.collate.collators import PaddedCollator
from seqtool.drafts import feature_rows, features_folder, load_features, write_features
from seqtool.errors import BadRecord


def write(folder, index, length=3):
    aux, final = torch.randn(1000, 12)[:length], torch.randn(1, length, 4)
    path = write_features(folder, index, np.arange(length), np.ones(length, bool), aux, final)
    return path, aux, final


def test_the_layout_is_specforges(tmp_path):
    path, aux, final = write(tmp_path, 2001)
    assert path == tmp_path / "rows_2000-4000" / "data_2001.ckpt"
    expected = {
        "input_ids": torch.tensor([0, 1, 2]),
        "loss_mask": torch.tensor([1, 1, 1]),
        "aux_hidden_state": aux[None],
        "hidden_state": final,
    }
    torch.testing.assert_close(torch.load(path, weights_only=True), expected)
    assert path.stat().st_size < 1000 * 12  # not the whole tensor of which `aux` is a view


def test_loading_renames_the_states_and_clears_the_last_target(tmp_path):
    path, aux, final = write(tmp_path, 0)
    batch = PaddedCollator()([load_features(path), load_features(write(tmp_path, 1, 2)[0])])
    assert batch["loss_mask"].tolist() == [[1, 1, 0], [1, 0, 0]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert torch.equal(batch["hidden_state"][0], aux)
    assert torch.equal(batch["target"][0], final[0])


def test_files_come_in_the_order_of_their_numbers(tmp_path):
    for index in (10_000, 2, 10, 2000):
        write(tmp_path / "features", index)
    folder = features_folder(str(tmp_path))
    assert [row.index for row in feature_rows(folder, limit=3)] == [2, 10, 2000]
    assert features_folder(str(folder / "rows_0-2000")) is None


@pytest.mark.parametrize("content", [{"input_ids": Fraction(1, 2)}, {"input_ids": [1]}, [1], None])
def test_other_content_is_a_bad_record(tmp_path, content):
    path = write(tmp_path, 0)[0]
    torch.save(content, path) if content else path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(BadRecord, match=r"data_0\.ckpt"):
        load_features(path)
