"""A model is resolved once, to a source that any process can use."""

import pickle
import subprocess
import sys

from seqtool.models.resolve import identify_model
from tests import field, models


def test_a_model_with_an_adapter_resolves_to_its_parts_and_is_hashed_only_on_request():
    folder = field.models()
    source = models.source(f"{folder}/base", adapter=f"{folder}/lora-bias")
    assert (source.path, source.adapter.path) == (f"{folder}/base", f"{folder}/lora-bias")
    assert source.fingerprint is None and {source.path, source.adapter.path} <= set(source.paths)

    identified = identify_model(source)
    base = identify_model(source.without_adapter())
    assert identified.fingerprint.startswith(f"{base.fingerprint}+")
    assert pickle.loads(pickle.dumps(identified)) == identified


def test_resolving_and_hashing_import_no_torch():
    code = (
        "import sys; from tests import models; models.fingerprint(sys.argv[1]); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, field.models() / "base"], check=True)
