"""Shortcuts for Hydra, which otherwise takes most of the time of a command on a tiny model.

Each command is still composed in full. Configs are copied faster, and what never changes is built
once. A command that runs in a new interpreter goes without these shortcuts.
"""

import copy

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, ListConfig, OmegaConf


def install():
    # Hydra copies the store for each lookup, with every path that an earlier test has registered.
    # It only reads that copy, and the store hands out copies of its configs anyway.
    ConfigStore.__deepcopy__ = lambda store, memo: store
    for kind in (DictConfig, ListConfig):
        kind.__deepcopy__ = lambda node, memo: _copied(node, node._parent)

    Plugins.instance()  # it defines the sources' classes anew
    packaged = SourcesRegistry.instance().resolve("pkg")
    _remember(packaged, "load_config", lambda source, config_path: (repr(source), config_path))
    _remember(OmegaConf, "structured", lambda given: isinstance(given, type) and given)
    # A loader serves one command, which merges the same files twice or more.
    _remember(
        ConfigLoaderImpl,
        "_compose_config_from_defaults_list",
        lambda loader, defaults, repo: (loader, repr(defaults), repr(repo.get_sources())),
    )

    # Hydra builds this for every file, and reads it only for a default that has an interpolation.
    choices = defaults_list._create_interpolation_map
    defaults_list._create_interpolation_map = lambda overrides, defaults, self_added: (
        any(each.is_interpolation() for each in defaults)
        and choices(overrides, defaults, self_added)
    )


def _remember(owner, name, key_of, most=200):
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
    return twin


def _twin(original, **changes):
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin
