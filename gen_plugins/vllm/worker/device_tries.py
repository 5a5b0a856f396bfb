"""The served tries on the device, for masks and ranking there. They go up before vLLM's cache."""

import weakref
from contextlib import suppress
from typing import Any

import torch

from gen_plugins.errors import GenPluginsError
from gen_plugins.kernels.device import is_uploaded, unload_trie, upload_trie
from gen_plugins.runtime.budget import Reserve
from gen_plugins.trie.trie import Trie
from gen_plugins.vllm import wire
from gen_plugins.vllm.catalogs.recipes import Recipe, RecipeBook
from gen_plugins.vllm.compat import gpu_sync_allowed
from gen_plugins.vllm.log import logger

RECIPES = RecipeBook()  # The logits processor and the searches share it.
_of_engines: "weakref.WeakValueDictionary[str, DeviceTries]" = weakref.WeakValueDictionary()


class DeviceTries:
    """Also holds room for a replacement of the largest, while the old version is still in use."""

    def __init__(self, config: Any, device: torch.device) -> None:
        self._device, self._copies = device, weakref.WeakSet[object]()
        self._configured = wire.configured(config)
        self._served = self._configured.served if self._configured else ()
        self._room: Reserve | None = None
        self.serves_masks = False  # Whether the logits processor needs it, beside any searches.

    @staticmethod
    def of(config: Any, device: torch.device) -> "DeviceTries":
        """The engine's one. Making it takes no memory."""
        device = torch.empty(0, device=device).device  # With its index, as a tensor's has.
        return _of_engines.setdefault(config.instance_id, DeviceTries(config, device))

    @staticmethod
    def used_by(config: Any) -> "DeviceTries | None":
        """The engine's one, if something has asked for it."""
        return _of_engines.get(config.instance_id)

    def take_memory(self) -> None:
        if self._room is None:
            sizes = [self._upload_at_start(recipe) for recipe in self._served]
            self._room = Reserve(max(sizes, default=0), self._device)
        self._room.take_back()

    def release_memory(self) -> None:
        if self._room is not None:
            self._room.release()

    def forget(self) -> None:
        """Take the served tries off the device."""
        self.release_memory()
        for recipe in self._served:
            with suppress(GenPluginsError):
                unload_trie(RECIPES.get(recipe), self._device)

    def _upload_at_start(self, recipe: Recipe) -> int:
        """Returns the bytes to hold for its replacement."""
        try:
            self._copies.add(copy := upload_trie(RECIPES.get(recipe), self._device))
        except GenPluginsError as error:
            logger.warning("The trie %r is uploaded at its first use: %s", recipe.name, error)
            return 0
        is_watched = recipe.path and self._configured and self._configured.settings.reload_interval
        return copy.nbytes if is_watched else 0

    def get(self, mask: wire.Mask) -> Trie | None:
        """The trie of a mask, on the device. None if it is not to be had."""
        try:
            self.upload_served(mask.recipe)
            trie = RECIPES.get(mask.recipe)
            with gpu_sync_allowed():  # Uploading a large array waits, once.
                upload_trie(trie, self._device).eos(mask.eos_token_ids)
            return trie
        except (GenPluginsError, torch.OutOfMemoryError) as error:
            logger.error("A request's trie is not at hand: %s", error)
            return None

    def upload_served(self, recipe: Recipe) -> None:
        """If the recipe names a new version of a served trie, give that the room held for it."""
        if not recipe.version:
            return
        if not is_uploaded(trie := RECIPES.get(recipe.served()), self._device):
            self.release_memory()
            with gpu_sync_allowed(), suppress(torch.OutOfMemoryError):
                self._copies.add(upload_trie(trie, self._device))
        elif len(self._copies) <= len(self._served):  # The old version has gone.
            self.take_memory()
