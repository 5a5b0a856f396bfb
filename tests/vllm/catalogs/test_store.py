import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from gen_plugins import Trie
from gen_plugins.vllm.catalogs import snapshots
from gen_plugins.vllm.catalogs.recipes import RecipeBook
from gen_plugins.vllm.catalogs.snapshots import Snapshot
from gen_plugins.vllm.catalogs.store import Observer, TrieStore
from tests.oracles import refused


class Notes(Observer):
    def __init__(self):
        self.results, self.ages = [], []

    def reloaded(self, name, result):
        self.results.append(result)

    def pending(self, name, seconds):
        self.ages.append(seconds)


@pytest.fixture
def path(tmp_path):
    Trie.from_sequences([[1]]).save(tmp_path / "a.trie")
    return tmp_path / "a.trie"


def test_a_snapshot_lasts_while_anyone_holds_it(shared):
    first = Snapshot.take(Trie.from_sequences([[1]]))
    second, other = Snapshot(first.version), Snapshot.take(Trie.from_sequences([[2]]))
    del first, other
    assert [path.stem for path in shared()] == [second.version]
    del second
    assert not shared()


def test_a_version_is_copied_once_however_many_servers_take_it(path, shared, monkeypatch):
    copies, copy = [], shutil.copyfile
    monkeypatch.setattr(snapshots.shutil, "copyfile", lambda *a: copies.append(copy(*a)))
    with ThreadPoolExecutor(8) as pool:
        held = list(pool.map(Snapshot.take, [path] * 8))
    assert (len(copies), len(shared()), len(held)) == (1, 1, 8)
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with refused("a.trie fails its checksum"):  # Although its header names a version that is there.
        Snapshot.take(path)


def test_a_reload_that_lacks_space_is_tried_again_less_and_less_often(path, shared, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    store, tried = TrieStore({"a": path}, notes := Notes()), []
    Trie.from_sequences([[2]]).save(path)
    with monkeypatch.context() as patch:
        patch.setattr(snapshots.shutil, "copyfile", full)
        for now in range(200):
            store.poll(now)
            tried += [now] * (len(notes.results) - len(tried))
    assert tried == [1, 2, 4, 8, 16, 32, 64, 124, 184]
    assert (notes.ages[-1], len(shared())) == (199, 1) and [1] in store.get("a").trie
    store.poll(244)
    assert (notes.results[-1], notes.ages[-1]) == ("ok", 0) and [2] in store.get("a").trie


def test_a_damaged_file_is_tried_once_and_lost_snapshots_are_written_again(path, shared):
    store = TrieStore({"a": path}, notes := Notes())
    shutil.rmtree(shared()[0].parent)
    path.write_bytes(b"damaged")
    for now in range(100):
        store.poll(now)
    assert (notes.results, notes.ages[-1]) == (["failed"], 99)
    assert [1] in Snapshot(store.get("a").version).trie


def test_entry_points_supply_tries_and_a_broken_one_is_skipped(tmp_path, monkeypatch):
    (tmp_path / "shop_tries.py").write_text(
        "from gen_plugins import Trie\ndef shoes(): return Trie.from_sequences([[4, 5]])\n"
    )
    (info := tmp_path / "shop-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shop\nVersion: 1\n")
    entries = "[gen_plugins.tries]\nshoes = shop_tries:shoes\nhats = shop_tries:gone\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    store = TrieStore({})
    assert [4, 5] in store.get("shoes").trie
    with refused("'hats' is not served: .*gone"):
        store.get("hats")
    (info / "entry_points.txt").write_text(entries.replace("hats", "default"))
    (tmp_path / "reinstalled").touch()
    with refused("entry 'default' failed"):
        TrieStore({})


def test_a_reload_warns_when_the_ids_or_an_attribute_change_their_type(path, caplog):
    Trie.from_sequences([[1]], item_ids=[5], attributes={"size": [1]}).save(path)
    store = TrieStore({"a": path}, Notes())
    Trie.from_sequences([[1]], item_ids=["5"], attributes={"size": ["XL"]}).save(path)
    for now in range(2):
        store.poll(now)
    assert "change from int to text" in caplog.text
    assert "'size' of the trie 'a' changes from integer to string" in caplog.text


def test_a_request_for_an_old_version_does_not_displace_the_newest(tmp_path):
    path, book = tmp_path / "a.trie", RecipeBook()
    Trie.from_sequences([[1]]).save(path)
    store = TrieStore({"a": str(path)})
    held, old = store.get("a"), store.recipe("a")
    Trie.from_sequences([[2], [3]]).save(path)
    store.poll(0), store.poll(1)
    new = store.recipe("a")
    newest = book.matching(new)
    assert len(book.matching(old)) == len(held.trie) == 1
    book._versions.clear()  # As after a lull.
    assert book.matching(new) is newest
