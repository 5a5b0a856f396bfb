"""Search a model of your own: an encoder of histories, and a decoder with a head for each level.

It makes up a shop in which each product is often followed by one other, trains for a few seconds
with `score`, and then searches with and without a cache of keys and values.
"""

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from gen_plugins import Trie, evaluate
from gen_plugins.pytorch import score, search


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x, past=None):
        """x: [rows, positions, width]. With `past` keys and values, there is one position."""
        queries, *own = self.attend(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        own = own if past is None else [torch.cat(pair, 2) for pair in zip(past, own, strict=True)]
        attended = scaled_dot_product_attention(queries, *own, is_causal=past is None)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x), own


class Recommender(nn.Module):
    def __init__(self, codes, width=32):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, width) for count in codes)
        self.encoder, self.decoder = (nn.ModuleList([Layer(width), Layer(width)]) for _ in "ed")
        self.heads = nn.ModuleList(nn.Linear(width, count) for count in codes)

    def encode(self, histories):
        """From [users, items, levels] to one vector for each user, as [users, 1, width]."""
        x = torch.stack([own(histories[..., n]) for n, own in enumerate(self.embeddings)], 2)
        x = x.flatten(1, 2)
        for layer in self.encoder:
            x, _ = layer(x)
        return x[:, -1:]

    def step(self, prefixes, memory):
        """The logits of the next code, from the whole prefix."""
        depth = prefixes.shape[1]
        x = torch.cat(
            [memory, *(self.embeddings[n](prefixes[:, n, None]) for n in range(depth))], 1
        )
        for layer in self.decoder:
            x, _ = layer(x)
        return self.heads[depth](x[:, -1])

    def cached_step(self, prefixes, state):
        """The same from the last code alone. The state that it returns follows each beam."""
        depth, cache = prefixes.shape[1], []
        x = self.embeddings[depth - 1](prefixes[:, -1:]) if depth else state
        for number, layer in enumerate(self.decoder):
            x, own = layer(x, state[number] if depth else None)
            cache.append(own)
        return self.heads[depth](x[:, -1]), cache


if __name__ == "__main__":
    torch.manual_seed(0)
    codes = [8, 16, 4]  # Levels may differ in width.
    ids = torch.stack([torch.randint(count, (100,)) for count in codes], 1).unique(dim=0)
    trie, follows = Trie.from_sequences(ids), torch.randperm(len(ids))  # An item's id is its row.
    model = Recommender(codes)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(150):
        histories = torch.randint(len(ids), (64, 1))
        loss = -score(
            model.step, trie, model.encode(ids[histories]), items=follows[histories]
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    histories = torch.arange(len(ids))[:, None]
    unseen = [trie.filter(exclude=seen) for seen in histories]
    for step in model.step, model.cached_step:
        hits = search(step, unseen, model.encode(ids[histories]), num_beams=5, exact=True)
        print(f"{step.__name__}: recall@5 is {evaluate(hits, follows.tolist(), k=5)['recall']:.2f}")
