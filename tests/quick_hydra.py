"""Shortcuts for Hydra, which otherwise takes most of the time of a command on a tiny model.

Each command is still composed in full. Configs are copied faster, and the same work is not done
twice. A command that runs in a new interpreter goes without these shortcuts.
"""

import copy

import yaml
from hydra._internal import defaults_list
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, ListConfig, Node, OmegaConf

from seqtool.cli.hydra_adapter.user_files import UserFileLoader


def install():
    for kind in (DictConfig, ListConfig):
        kind.__deepcopy__ = lambda node, memo: _copied(node, node._parent)
        kind._re_parent = _adopt_children

    Plugins.instance()  # it defines the sources' classes anew
    packaged = SourcesRegistry.instance().resolve("pkg")
    for name in ("load_config", "is_config", "is_group"):
        _remember(packaged, name, lambda source, config_path: (repr(source), config_path))
    _remember(OmegaConf, "structured", lambda given: isinstance(given, type) and given)
    # A command merges, checks and writes its config twice or more.
    _remember(UserFileLoader, "_compose_config_from_defaults_list", _same_packaged_files)
    _remember(OmegaConf, "merge", _same_schema_and_values)
    _remember(yaml, "dump", lambda data, stream=None, **how: stream is None and repr((data, how)))

    # Hydra builds this for every file, and reads it only for a default that has an interpolation.
    choices = defaults_list._create_interpolation_map
    defaults_list._create_interpolation_map = lambda overrides, defaults, self_added: (
        any(each.is_interpolation() for each in defaults)
        and choices(overrides, defaults, self_added)
    )


def _same_packaged_files(loader, defaults, repo):
    """A loader serves one command. Users' files are always merged, as it notes what they set."""
    if all(source.scheme() != "file" for source in repo.get_sources()):
        return loader, repr(defaults), *(key for key in loader._typed if key.startswith("data"))
    return None


def _same_schema_and_values(*configs):
    return type(configs[-1]) is dict and (*map(OmegaConf.get_type, configs), repr(configs))


def _remember(owner, name, key_of, most=500):
    """Make a function return a copy of its earlier result for the same key, if there is a key."""
    function, results = getattr(owner, name), {}

    def remembering(*arguments, **options):
        if not (key := key_of(*arguments, **options)):
            return function(*arguments, **options)
        if key not in results:
            if len(results) == most:
                results.clear()
            results[key] = function(*arguments, **options)
        return copy.deepcopy(results[key])

    setattr(owner, name, remembering)


def _copied(node, parent):
    """What OmegaConf's own deep copy makes, without running each node's constructor."""
    metadata = _twin(node._metadata, flags=node._metadata.flags.copy())
    resolved = metadata.resolver_cache
    metadata.resolver_cache = copy.deepcopy(resolved) if resolved else resolved.copy()
    twin = _twin(node, _metadata=metadata, _parent=parent, _flags_cache=None)
    match vars(node).get("_content"):
        case dict(children):
            vars(twin)["_content"] = {key: _copied(each, twin) for key, each in children.items()}
        case list(children):
            vars(twin)["_content"] = [_copied(each, twin) for each in children]
        case Node() as child:  # a union's
            vars(twin)["_content"] = _copied(child, twin)
    return twin


def _adopt_children(node):
    """What OmegaConf does to the whole tree after each merge, without its checks of types."""
    content = vars(node)["_content"]
    children = content.values() if type(content) is dict else content
    for child in children if type(content) in (dict, list) else ():
        state = vars(child)
        state["_parent"], state["_flags_cache"] = node, None
        if "_content" in state:
            child._re_parent()


def _twin(original, **changes):
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin
