import pytest

from seqtool.config import DataConfig, ProtocolConfig
from seqtool.data.tokenize.encoder import Encoder
from seqtool.types import Row, TokenizerInfo
from tests import models


@pytest.mark.parametrize(
    "settings, kept", [({}, 41), ({"max_length": 16}, 15), ({"truncate": "right"}, 15)]
)
def test_training_windows_a_long_text_unless_a_cut_is_asked_for(settings, kept):
    tokenizer = models.tokenizer(models.GPT2)
    vocabulary = TokenizerInfo(tokenizer, len(tokenizer), 16)
    encoder = Encoder(vocabulary, DataConfig(**settings), ProtocolConfig(), "train")
    text = " one two" * 20
    (record,) = encoder.encode([Row(0, "here", {"text": text})])
    whole = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert record.parts[0].target_ids().tolist() == whole[:kept]
    assert ("truncated" in record.flags) == bool(settings)
