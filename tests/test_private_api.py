"""Libraries' private names are used only in seqtool/private_api, and a rename fails loudly."""

import ast
import pickle
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import GenerationConfig, LlamaConfig
from transformers.integrations import hub_kernels

import seqtool
from seqtool import private_api
from seqtool.private_api import LibraryChanged
from seqtool.private_api import peft as peft_api
from seqtool.private_api import torch as torch_api
from seqtool.private_api import transformers as transformers_api
from tests import models

PACKAGE = Path(seqtool.__file__).parent
HOMES = ("private_api/", "cli/hydra_adapter")
# Python documents the first five, and the others are seqtool's own.
NOT_OF_A_LIBRARY = {"_replace", "_asdict", "_fields", "_make", "_exit", "_target_", "_declared"}
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "attrgetter", "import_module"}


def is_private(dotted):
    parts = set(dotted.split(".")) - NOT_OF_A_LIBRARY
    return any(re.fullmatch(r"_\w+(?<!__)", part) for part in parts)


def members(tree):
    """Return the names of the methods and attributes that a file's own classes define."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.FunctionDef):
                    names.add(statement.name)
                elif isinstance(statement, ast.AnnAssign):
                    names.add(statement.target.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            names.add(node.attr)
    return names


def names_in(node):
    """Return the names that one node imports, or looks up in a call or in `vars`."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    keys = []
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func)
        if function.rpartition(".")[2] in BY_NAME or re.search(r"vars\(|__dict__", function):
            keys = node.args
    elif isinstance(node, ast.Subscript) and re.search(r"vars\(|__dict__", ast.unparse(node.value)):
        keys = [node.slice]
    return [str(key.value) for key in keys if isinstance(key, ast.Constant)]


def falls_back_on_an_import(node):
    if not isinstance(node, ast.Try):
        return False
    imports = any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in node.body)
    goes_on = any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
    return imports and goes_on


def private_uses(source):
    tree = ast.parse(source)
    own_names = members(tree)
    uses = []
    for node in ast.walk(tree):
        names = names_in(node)
        if isinstance(node, ast.Attribute) and node.attr not in own_names:
            names.append(node.attr)
        uses += [f"{node.lineno}: {name}" for name in names if is_private(name)]
        if falls_back_on_an_import(node):
            uses.append(f"{node.lineno}: a fallback for an import")
    return uses


def test_no_other_module_uses_a_private_name():
    uses = []
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(PACKAGE).as_posix()
        if not name.startswith(HOMES):
            uses += [f"{name}:{use}" for use in private_uses(path.read_text())]
    assert uses == []


@pytest.mark.parametrize(
    "source",
    [
        "model._modules",
        "config._attn_implementation = None",
        "torch._C.is_on()",
        "import torch._dynamo",
        "from torch._C import Store",
        "from torch.fx.experimental import _config",
        "getattr(weight, '_is_hf_initialized', False)",
        "vars(layer).get('_hooks')",
        "layer.__dict__['_hooks']",
        "try:\n from peft import Old\nexcept ImportError:\n Old = None",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert len(private_uses(source)) == 1


def test_the_installed_libraries_have_the_optional_attributes():
    weight = torch.ones(1)
    assert not transformers_api.is_loaded(weight)
    transformers_api.mark_loaded(weight)
    assert transformers_api.is_loaded(weight)
    model = models.tiny("llama")
    assert peft_api.adapter_key_mapping(model) is None
    model.activation_checkpointing_enable()
    assert transformers_api.checkpoint_function_attribute() in vars(model.model.layers[0])


def test_the_names_that_only_a_gpu_or_fsdp1_needs_exist():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    weight = torch.ones(1)
    assert not torch_api.is_flattened_by_fsdp1(weight)
    _set_fsdp_flattened(weight)
    assert torch_api.is_flattened_by_fsdp1(weight)
    for module, names in torch_api.PICKLED_IN_CHECKPOINT_INDEX.items():
        assert names <= set(dir(private_api.imported(module)))


def test_a_renamed_attribute_is_neither_written_nor_read_as_a_default():
    generation = GenerationConfig()
    del generation._from_model_config
    with pytest.raises(LibraryChanged, match=r"transformers \S+ has no `_from_model_config`"):
        transformers_api.mark_customised(generation)
    assert not hasattr(generation, "_from_model_config")
    config = LlamaConfig()
    del config._experts_implementation_internal
    with pytest.raises(LibraryChanged, match="_experts_implementation"):
        transformers_api.limit_implementations(config, [None], [None])
    with pytest.raises(LibraryChanged, match="_is_initialised"):
        private_api.optional_attribute("transformers.core_model_loading", "_is_initialised")
    with pytest.raises(LibraryChanged, match="no_such_limit"):
        torch_api.with_dynamo_settings(print, no_such_limit=1)
    with pytest.raises(LibraryChanged, match=r"torch\._gone\.config") as raised:
        private_api.imported("torch._gone.config")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_no_model_loads_if_kernel_downloads_cannot_be_refused(tmp_path, monkeypatch):
    models.tiny("llama").save_pretrained(tmp_path)
    monkeypatch.delattr(hub_kernels, "get_kernel_hub")
    with pytest.raises(LibraryChanged, match="get_kernel_hub"):
        seqtool.Scorer.from_pretrained(tmp_path)
    assert not hasattr(hub_kernels, "get_kernel_hub")
    assert seqtool.Scorer.from_pretrained(tmp_path, hub_kernels=True).fast_paths


def test_a_kernel_that_goes_round_the_guard_stops_the_load(tmp_path, monkeypatch):
    models.tiny("llama").save_pretrained(tmp_path)
    loaded = []
    monkeypatch.setattr(sys.modules["kernels"], "get_loaded_kernels", lambda: loaded)
    kernel = SimpleNamespace(repo_info=SimpleNamespace(repo_id="some/kernel", revision="abc"))
    as_it_is_built = torch.nn.modules.module.register_module_module_registration_hook
    with (
        as_it_is_built(lambda *_: loaded.append(kernel)),
        pytest.raises(seqtool.ConfigError, match=r"model\.hub_kernels=true"),
    ):
        seqtool.Scorer.from_pretrained(tmp_path)
