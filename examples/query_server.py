"""Query a served catalog with the `openai` client. First, in another terminal:

    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
    gen-plugins build examples/countries.txt --tokenizer $MODEL -o countries.trie
    vllm serve $MODEL --host 127.0.0.1 \\
        --guided-decoding-backend trie --guided-decoding-trie-path countries.trie

Then: python examples/query_server.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
model = client.models.list().data[0].id


def ask(n=1, max_tokens=None, **extra):
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Name one country in South America."}],
        n=n,
        max_tokens=max_tokens,
        temperature=0,
        extra_body=extra,
    )
    return [choice.message.content for choice in reply.choices]


print("One item:", ask())
best = ask(n=4, use_beam_search=True)
print("The best four:", best)
print("Four others:", ask(n=4, use_beam_search=True, vllm_xargs={"trie_exclude": best}))
print("One of a list:", ask(structured_outputs={"choice": ["Peru", "Norway"]}))
print("No trie:", ask(max_tokens=8, vllm_xargs={"trie": "none"}))
