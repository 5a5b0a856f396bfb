"""The tries that the device route walks, uploaded before vLLM sizes its cache."""

import weakref
from typing import Any

import torch

from gen_plugins.errors import GenPluginsError
from gen_plugins.kernels.device import is_uploaded, upload_trie
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.log import logger
from gen_plugins.vllm.worker.memory import RECIPES, Reserve


class DeviceTries:
    """Also holds room for a replacement of the largest, while the old version is still in use."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self._device, self._copies = device, weakref.WeakSet[object]()
        configured, sizes = wire.configured(config), [0]
        for recipe in configured.served if configured else ():
            try:
                self._copies.add(copy := upload_trie(RECIPES.get(recipe), device))
            except GenPluginsError as error:
                logger.warning("The trie %r is uploaded at its first use: %s", recipe.name, error)
                continue
            if recipe.path and configured and configured.settings.reload_interval:
                sizes.append(copy.nbytes)
        self._served = len(configured.served) if configured else 0
        self._room = Reserve(max(sizes), device)

    def get(self, mask: wire.Mask) -> Trie | None:
        """None if the trie is not to be had."""
        try:
            if mask.recipe.version:
                self._upload_served(RECIPES.get(mask.recipe.served()))
            trie = RECIPES.get(mask.recipe)
            upload_trie(trie, self._device).eos(mask.eos_token_ids)
            return trie
        except (GenPluginsError, torch.OutOfMemoryError) as error:
            logger.error("A request's trie is not at hand: %s", error)
            return None

    def _upload_served(self, trie: Trie) -> None:
        if not is_uploaded(trie, self._device):
            self._room.release()
            self._copies.add(upload_trie(trie, self._device))
        elif len(self._copies) <= self._served:  # The old version has gone.
            self._room.take_back()
