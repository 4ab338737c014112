"""`nybble chat`, and the options that it shares with `generate`."""

import io
import os
import pty
import select
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from nybble._runtime.speculation.rounds import Rounds
from PIL import Image

from support import add_tokenizer, llama, run, save_llava

pytestmark = pytest.mark.filterwarnings("error:generating with Transformers")

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[assistant]{% endif %}"
GREEDY = ["--max-new-tokens", 6, "--temperature", 0, "--device", "cpu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    folder = add_tokenizer(tmp_path_factory.mktemp("chat"))
    llama(vocab_size=95, eos_token_id=None, max_position_embeddings=128).float().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def chat(monkeypatch, capfd):
    def piped(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        capfd.readouterr()
        code = run("chat", *arguments)
        out, err = capfd.readouterr()
        return code, out.splitlines(), err

    return piped


def stock_answers(folder, messages, questions):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for question in questions:
        messages = [*messages, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        said = tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0, -6:])
        messages.append({"role": "assistant", "content": said})
        yield said


def test_each_line_is_a_turn_that_follows_the_cache(folder, chat):
    system = [{"role": "system", "content": "Be brief"}]
    expected = [
        *stock_answers(folder, system, ["One", "Two <image>"]),
        *stock_answers(folder, system, ["Three"]),
    ]
    clean = b"One\nTwo <image>\n/clear\nThree\n/exit\nFour\n"
    for lines in (clean, clean.replace(b"\n", b"\r"), b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n")):
        code, answers, costs = chat(lines, folder, "--system", "Be brief", *GREEDY)
        assert (code, answers) == (0, expected)
        assert "(41 cached)" in costs


def test_sampling_follows_the_seed(folder, capfd):
    def answer(*options):
        assert run("generate", folder, "Hello", "--max-new-tokens", 12, "--device", "cpu", *options) == 0
        return capfd.readouterr().out

    assert (
        answer("--top-p", 0.9, "--seed", 1)
        == answer("--top-p", 0.9, "--seed", 1)
        != answer("--top-p", 0.9, "--seed", 2)
    )
    assert (
        answer("--top-k", 1)
        == answer()
        == answer("--temperature", 0)
        != answer("--temperature", 2, "--seed", 1)
    )


def test_drafts_do_not_change_a_conversation(folder, chat):
    def answers(*options):
        with mock.patch.object(Rounds, "steps", autospec=True, side_effect=Rounds.steps) as speculations:
            code, lines, _ = chat(b"abcabcabc\nand again\n", folder, *GREEDY, *options)
        return code, lines, speculations.call_count

    _, expected, count = answers()
    assert (len(expected), count) == (2, 0)
    assert answers("--prompt-lookup") == answers("--assistant", folder) == (0, expected, 2)
    assert answers("--prompt-lookup", "--mtp")[0] == 2


def test_what_cannot_be_answered_is_named(folder, tiny_llama, chat):
    for lines, message in (
        (b"caf\xe9\n", "standard input: expected UTF-8"),
        (b"/image a.png\n", "a model that takes images"),
        (b"long " * 30, "fewer than 128 tokens"),
    ):
        code, _, err = chat(lines, folder, *GREEDY)
        assert (code, message in err) == (1, True)
    assert "context of 128 tokens is full" in chat(b"x" * 108, folder, *GREEDY)[2]
    assert chat(b"", folder, "--temperature", "nan")[0] == 2


def test_images(tmp_path, chat, capfd):
    folder, picture = save_llava(tmp_path / "llava", torch.float32), tmp_path / "red.png"
    Image.new("RGB", (20, 20), "red").save(picture)
    parts = [{"type": "image", "path": str(picture)}, {"type": "text", "text": "What"}]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    tokens = transformers.AutoModelForImageTextToText.from_pretrained(folder).generate(
        **inputs, max_new_tokens=6
    )
    expected = processor.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    capfd.readouterr()
    assert run("generate", folder, "What", "--image", picture, *GREEDY) == 0
    assert capfd.readouterr().out == expected + "\n"
    code, answers, costs = chat(f"/image {picture}\nWhat\nAnd\nSo\n".encode(), folder, *GREEDY)
    assert (code, answers[0], len(answers)) == (0, expected, 3)
    assert "cached" in costs


def test_a_terminal_survives_a_mistake(folder):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "nybble", "chat", folder, *map(str, GREEDY)]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process:

        def after(line, awaited):
            os.write(ours, line)
            seen = b""
            while awaited not in seen.decode() or not seen.endswith(b"> "):
                assert select.select([ours], [], [], 300)[0], seen
                seen += os.read(ours, 4096)

        try:
            after(b"", "/clear")
            after(b"/image a.png\n", "takes images")
            after(b"One\n", next(stock_answers(folder, [], ["One"])))
            os.write(ours, b"/exit\n")
            assert process.wait(300) == 0
        finally:
            process.kill()
            os.close(ours), os.close(theirs)
