"""One question, one small model: ordinary beams, beams that keep to a catalog, and then JSON."""

import time
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

from gen_plugins import Pattern, Trie
from gen_plugins.hf import TrieBeamSearch, TrieLogitsProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Name one country in South America."
OPENING = "One country in South America is"
BEAMS = 12

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
countries = Path(__file__).with_name("countries.txt").read_text(encoding="utf-8").splitlines()
trie = Trie.from_strings(countries, tokenizer, prefix=" ", suffix=".")

turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": OPENING}]
inputs = tokenizer.apply_chat_template(turns, continue_final_message=True, return_tensors="pt")
ways = {"Unconstrained": {"length_penalty": 0}, "Trie": {"custom_generate": TrieBeamSearch(trie)}}
for options in ways.values():  # So that neither side is timed on its first call.
    model.generate(**inputs, num_beams=2, max_new_tokens=2, **options)

table, columns = Table(title=f"{OPENING} ...", show_footer=True), []
for title, options in ways.items():
    start = time.perf_counter()
    output = model.generate(
        **inputs,
        num_beams=BEAMS,
        num_return_sequences=BEAMS,
        max_new_tokens=trie.max_length + 1,
        **options,
    )
    seconds = time.perf_counter() - start
    texts = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    answers = [text.strip().removesuffix(".") for text in texts]
    valid = sum(answer in countries for answer in answers)
    table.add_column(title, footer=f"{valid} of {BEAMS} valid, {seconds:.1f} s")
    columns.append([Text(repr(a), "green" if a in countries else "red") for a in answers])

for row in zip(*columns, strict=True):
    table.add_row(*row)
Console().print(table)

country = {"type": "string", "x-trie": "countries"}
two = {"type": "array", "items": country, "minItems": 2, "maxItems": 2, "uniqueItems": True}
schema = {"type": "object", "properties": {"countries": two}, "required": ["countries"]}
schema["additionalProperties"] = False
tries = {"countries": Trie.from_strings(countries, tokenizer)}
processor = TrieLogitsProcessor.for_model(model, Pattern.json(schema, tokenizer, tries=tries))
turns = [{"role": "user", "content": "Name two countries in South America, in JSON."}]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=60, logits_processor=[processor])
answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
print(f"As JSON: {answer}")
