"""What speculation gains on real weights, and what it costs: the tables of docs/speculation.md.

python bench/speculation.py MODEL [--assistant MODEL] [--activations int8]

The name of a shape in bench/shapes.py gives only the costs: random weights repeat themselves.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import nybble
import shapes
import torch
import transformers
from models import random_model
from nybble._runtime.head import Head
from nybble._runtime.network import Network
from nybble._runtime.settings import Settings
from nybble._runtime.speculation.lookup import Lookup
from nybble._runtime.speculation.pacer import Pacer
from timing import print_table
from torch import Tensor

NEW_TOKENS, CONTEXT, RUNS = 160, 256, 3

LETTER = (
    "Dear Sir or Madam, I am writing to ask about the flat on Mill Street that you advertised last week. I "
    "would like to move in at the begining of March, and I plan to stay for at least two years. Could you "
    "tell me wether the rent includes heating and water? I work from home, so I also need a reliable "
    "internet conection. I would be glad to visit on any weekday afternoon. Thank you for your time."
)
REPORT = (
    "The harbour bridge was closed on Monday after inspectors found cracks in two of its steel cables. The "
    "city council said that repairs would take about six weeks and would cost less than had been feared. In "
    "the meantime, a free ferry will run every twenty minutes from six in the morning until midnight. "
    "Lorries must use the northern bypass, which adds fourteen kilometres to the journey. Shop owners on "
    "both banks have asked the council to lower their rates until the bridge opens again."
)
CODE = """```python
def summarise(rows):
    total = 0
    largest = None
    for row in rows:
        if row["amount"] is None:
            continue
        total += row["amount"]
        if largest is None or row["amount"] > largest["amount"]:
            largest = row
    return {"total": total, "largest": largest, "count": len(rows)}
```"""
TASKS = {
    "Edit": [
        f"Correct the spelling in this text, and change nothing else:\n\n{LETTER}",
        f"Rewrite this function with the variable total renamed to amount_sum:\n\n{CODE}",
        f"Add a docstring to this function:\n\n{CODE}",
    ],
    "Quote": [
        f"Repeat this text word for word:\n\n{REPORT}",
        f"{REPORT}\n\nQuote the sentences that say how people and goods can cross the river.",
        f"Turn each sentence of this text into a bullet point:\n\n{REPORT}",
    ],
    "Chat": [
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "How should I prepare for a job interview?",
    ],
}


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_available():  # A model keeps only the graphs of its last settings.
        work()
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turn(works: list[Callable[[], object]], runs: int) -> list[float]:
    """The median times. Taking turns spreads a machine's drift over all of them."""
    rounds = [[seconds(work) for work in works] for _ in range(runs)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def task_row(model: Any, prompts: list[Tensor], options: dict[str, Any]) -> list[str]:
    """The rates leave out the prompt and the first token."""

    def answers(new_tokens: int, **more: Any) -> list[Tensor]:
        return [
            nybble.generate(model, ids, max_new_tokens=new_tokens, do_sample=False, **more)[0, ids.shape[1] :]
            for ids in prompts
        ]

    with mock.patch.object(Pacer, "record", autospec=True, side_effect=Pacer.record) as rounds:
        drafted = answers(NEW_TOKENS, **options)
    plain = answers(NEW_TOKENS)
    tokens, drafted_tokens = (sum(len(answer) - 1 for answer in own) for own in (plain, drafted))
    first, whole, drafted_whole = in_turn(
        [partial(answers, 1), partial(answers, NEW_TOKENS), partial(answers, NEW_TOKENS, **options)], RUNS
    )
    rate, drafted_rate = tokens / (whole - first), drafted_tokens / (drafted_whole - first)
    return [
        f"{rate:.1f}",
        f"{drafted_rate:.1f}",
        f"{drafted_rate / rate:.2f}",
        f"{drafted_tokens / (rounds.call_count - len(prompts)):.2f}",
        f"{sum(map(torch.equal, plain, drafted))} of {len(prompts)}",
    ]


def print_step_costs(model: Any) -> None:
    network, decoder = Network(model), nybble.Decoder.from_model(model, capacity=CONTEXT + 16)
    x = model.get_input_embeddings()(torch.randint(1000, (1, CONTEXT), device=model.device))
    decoder.prefill(list(x))
    lengths, head = (
        decoder.cache.lengths.clone(),
        Head(network, Settings(model, {"max_new_tokens": NEW_TOKENS, "do_sample": False}, 0), 1),
    )
    head.prepare()

    def step(tokens: int) -> None:
        head.logits(decoder.step(x[:, :tokens]), None)
        decoder.cache.lengths.copy_(lengths)
        decoder.cache.longest = CONTEXT

    def replayed(tokens: int) -> Callable[[], object]:
        step(tokens)
        if not x.is_cuda:
            return partial(step, tokens)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(tokens)
        return graph.replay

    sizes = [1, 2, 4, 8]
    times = in_turn([replayed(size) for size in sizes], 25)
    print_table(
        ["Tokens in a step", *map(str, sizes)], [["Its time", *(f"{t / times[0]:.2f}" for t in times)]]
    )


def print_cost_of_wrong_drafts(model: Any, ids: Tensor, options: dict[str, Any]) -> None:
    """Lookup does all its work, and then guesses each token's neighbour. The vocabulary must be even."""
    guess = Lookup.guess
    run = partial(
        nybble.generate,
        model,
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
    )

    def wrong_guess(*given: Any) -> Tensor:
        draft = guess(*given)
        draft[:, 1:].bitwise_xor_(1)
        return draft

    with mock.patch.object(Lookup, "guess", wrong_guess):
        plain, wrong = in_turn([run, partial(run, **options)], 2 * RUNS + 1)
    print(f"Drafts that are never right take {wrong / plain:.3f} of the plain time.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a packed checkpoint with a chat template, or a shape")
    parser.add_argument("--assistant", help="drafts in place of prompt lookup")
    parser.add_argument("--activations", default="auto")
    arguments = parser.parse_args()
    lookup = {"prompt_lookup_num_tokens": 11}
    if arguments.model in shapes.SHAPES:
        print_step_costs(model := random_model(arguments.model))
        print_cost_of_wrong_drafts(model, shapes.prompts(1).cuda(), lookup)
        return
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    load = partial(nybble.from_pretrained, device_map=device, activations=arguments.activations)
    model, tokenizer = load(arguments.model), transformers.AutoTokenizer.from_pretrained(arguments.model)
    options: dict[str, Any] = (
        {"assistant_model": load(arguments.assistant)} if arguments.assistant else lookup
    )

    def encoded(prompt: str) -> Tensor:
        chat = [{"role": "user", "content": prompt}]
        inputs: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return torch.as_tensor(inputs.input_ids, device=device)

    print_step_costs(model)
    print_table(
        ["Task", "Plain tokens/s", "With drafts", "Ratio", "Tokens a round", "Same answers"],
        [[task, *task_row(model, list(map(encoded, texts)), options)] for task, texts in TASKS.items()],
    )
    if not arguments.assistant:
        print_cost_of_wrong_drafts(model, encoded(TASKS["Chat"][0]), options)


if __name__ == "__main__":
    main()
